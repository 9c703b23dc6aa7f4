# The connectors and `lakehouse service`. Your project is mounted at /project: see docs/service.md.
FROM python:3.11-slim-bookworm

# tini reaps the processes of a killed run. Microsoft's ODBC driver needs the two libraries, and Meltano installs
# other projects' taps with git.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git libgssapi-krb5-2 libltdl7 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home lakehouse

WORKDIR /src
COPY constraints.txt ./
COPY plugins plugins
COPY taps taps
COPY targets targets
RUN pip install --no-cache-dir --constraint constraints.txt \
    ./plugins/lakehouse-kit \
    ./plugins/lakehouse-cli \
    ./targets/target-lakehouse-delta \
    ./taps/tap-eventhub \
    "./taps/tap-inventory-postgres[azure,stores]" \
    "./taps/tap-rest-paginated[azure,stores]" \
    "./taps/tap-sql[azure,mssql,mysql,postgres,stores]"

USER 1000
WORKDIR /project
EXPOSE 8750
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8750/static/icon.svg')"]
ENTRYPOINT ["tini", "--", "lakehouse"]
CMD ["service", "--host", "0.0.0.0"]
