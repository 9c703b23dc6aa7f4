project_id: lakehouse-connectors
default_environment: dev
send_anonymous_usage_stats: false
cli:
  disable_version_check: true
environments:
  - name: dev

# `make setup` installs the plugins, so they have no pip_url.
plugins:
  extractors:
    - name: tap-rest-paginated
      namespace: tap_rest_paginated
      executable: .venv/bin/tap-rest-paginated
      config:
        base_url: http://127.0.0.1:8765 # `make sandbox`
        streams:
          - name: products
            path: products
            params: {limit: 500}
            primary_keys: [id]
      capabilities: [about, catalog, discover, state, stream-maps, schema-flattening]
      use_cached_catalog: false
      settings: # seconds are strings here, because `kind: decimal` crashes `meltano run`
        - {name: base_url, kind: string}
        - {name: streams, kind: array}
        - {name: auth.type, kind: string}
        - {name: auth.token, kind: string, sensitive: true}
        - {name: auth.username, kind: string}
        - {name: auth.password, kind: string, sensitive: true}
        - {name: auth.key, kind: string, sensitive: true}
        - {name: auth.name, kind: string}
        - {name: auth.location, kind: string}
        - {name: headers, kind: object, sensitive: true}
        - {name: timeout_seconds, kind: string}
        - {name: max_retries, kind: integer}
        - {name: backoff_seconds, kind: string}
        - {name: max_wait_seconds, kind: string}
        - {name: max_response_mb, kind: integer}
        - {name: max_concurrency, kind: integer}
        - {name: stream_maps, kind: object}
        - {name: stream_map_config, kind: object, sensitive: true}
        - {name: faker_config, kind: object}
        - {name: flattening_enabled, kind: boolean}
        - {name: flattening_max_depth, kind: integer}
        - {name: flattening_max_key_length, kind: integer}
        - {name: flattening_separator, kind: string}

  loaders:
    - name: target-lakehouse
      namespace: target_lakehouse_delta
      executable: .venv/bin/target-lakehouse-delta
      config:
        uri: ./lakehouse
      capabilities: [about, activate-version, batch, stream-maps, schema-flattening]
      settings:
        - {name: uri, kind: string}
        - {name: storage_options, kind: object, sensitive: true}
        - {name: default_target_schema, kind: string}
        - {name: load_method, kind: string}
        - {name: streams, kind: object}
        - {name: on_invalid, kind: string}
        - {name: validate_records, kind: boolean}
        - {name: max_commit_interval, kind: string}
        - {name: batch_size_rows, kind: integer}
        - {name: add_record_metadata, kind: boolean}
        - {name: hard_delete, kind: boolean}
        - {name: process_activate_version_messages, kind: boolean}
        - {name: delete_batch_files, kind: boolean}
        - {name: batch_storage_options, kind: object, sensitive: true}
        - {name: stream_maps, kind: object}
        - {name: stream_map_config, kind: object, sensitive: true}
        - {name: faker_config, kind: object}
        - {name: flattening_enabled, kind: boolean}
        - {name: flattening_max_depth, kind: integer}
        - {name: flattening_max_key_length, kind: integer}
        - {name: flattening_separator, kind: string}
