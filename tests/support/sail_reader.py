"""Prints a Delta table as JSON, read by Sail, which is not the `deltalake` package. Usage: sail_reader.py TABLE..."""

import json
import sys

from pysail.spark import SparkConnectServer
from pyspark.sql import SparkSession

server = SparkConnectServer("127.0.0.1", 0)
server.start()
spark = SparkSession.builder.remote(f"sc://127.0.0.1:{server.listening_address[1]}").getOrCreate()
for table in sys.argv[1:]:
    print(json.dumps(spark.read.format("delta").load(table).toArrow().to_pylist(), default=str))
spark.stop()
server.stop()
