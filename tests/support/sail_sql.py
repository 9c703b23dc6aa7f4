"""Runs SQL on a Delta table in Sail, and prints each result as JSON. Usage: sail_sql.py TABLE STATEMENT..."""

import json
import sys

from pysail.spark import SparkConnectServer
from pyspark.sql import SparkSession

server = SparkConnectServer("127.0.0.1", 0)
server.start()
spark = SparkSession.builder.remote(f"sc://127.0.0.1:{server.listening_address[1]}").getOrCreate()
spark.sql(f"CREATE TABLE t USING delta LOCATION '{sys.argv[1]}'").collect()
for statement in sys.argv[2:]:
    print(json.dumps(spark.sql(statement).toArrow().to_pylist(), default=str))
spark.stop()
server.stop()
