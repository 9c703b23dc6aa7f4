project_id: lakehouse-connectors
default_environment: dev
send_anonymous_usage_stats: false
cli:
  disable_version_check: true
environments:
  - name: dev

# `make setup` installs the plugins, so they have no pip_url. Their settings are declared under plugins/.
# The sources here are the ones that `make sandbox` serves.
plugins:
  extractors:
    - name: tap-rest-paginated
      variant: lakehouse
      executable: .venv/bin/tap-rest-paginated
      config:
        base_url: http://127.0.0.1:8765
        streams:
          - name: products
            path: products
            params: {limit: 500}
            primary_keys: [id]

    - name: tap-inventory-postgres
      variant: lakehouse
      executable: .venv/bin/tap-inventory-postgres
      config:
        host: 127.0.0.1
        port: 8766
        user: reader
        password: sandbox-only # a real one belongs in .env, as TAP_INVENTORY_POSTGRES_PASSWORD
        database: postgres

    # The same tap with Parquet BATCH files: the fastest way, for a target that takes them.
    - name: tap-inventory-batch
      inherit_from: tap-inventory-postgres
      config:
        batch_config: {encoding: {format: parquet}}

    # For SQL Server, MySQL, SQLite and others. The sandbox has only PostgreSQL, so here it reads a query from that.
    - name: tap-sql
      variant: lakehouse
      executable: .venv/bin/tap-sql
      config:
        sqlalchemy_url: postgresql://reader@127.0.0.1:8766/postgres
        password: sandbox-only # a real one belongs in .env, as TAP_SQL_PASSWORD
        streams:
          low_stock: {query: 'SELECT sku_id, warehouse_code FROM inventory."InventorySnapshot" WHERE stock_on_hand < 5'}
      select: [low_stock.*]

    - name: tap-eventhub
      variant: lakehouse
      executable: .venv/bin/tap-eventhub
      config:
        # A real one belongs in .env, as TAP_EVENTHUB_CONNECTION_STRING.
        connection_string: Endpoint=sb://127.0.0.1:8767;SharedAccessKeyName=sandbox;SharedAccessKey=sandbox-key;UseDevelopmentEmulator=true;EntityPath=sales
        stream_name: sales_events
        event_time_path: $.sold_at

  loaders:
    - name: target-lakehouse
      variant: lakehouse
      executable: .venv/bin/target-lakehouse-delta
      config:
        uri: ./lakehouse
        delete_batch_files: true

  utilities:
    - name: lakehouse
      variant: lakehouse
      executable: .venv/bin/lakehouse
      config:
        max_age: 26h
        owners: # by table or by extractor
          products: Catalogue team
          inventory_*: Warehouse operations
          tap-eventhub: Store systems

jobs:
  - name: products
    tasks: [tap-rest-paginated target-lakehouse]
  - name: inventory
    tasks: [tap-inventory-batch target-lakehouse]
  - name: sales-events
    tasks: [tap-eventhub target-lakehouse]

# `lakehouse service` runs these, in UTC unless the utility has a time_zone.
schedules:
  - {name: nightly-products, job: products, interval: 0 2 * * *}
  - {name: evening-inventory, job: inventory, interval: 30 18 * * *}
  - {name: frequent-sales, job: sales-events, interval: "*/5 * * * *"}
