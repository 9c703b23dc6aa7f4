"""Django REST Framework, with each of its three paginators. Usage: drf.py ROWS.json; it prints its port."""

import json
import sys
from pathlib import Path
from wsgiref.simple_server import WSGIRequestHandler, make_server

import django
from django.conf import settings

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    REST_FRAMEWORK={
        "DEFAULT_AUTHENTICATION_CLASSES": [],
        "DEFAULT_PERMISSION_CLASSES": [],
        "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
        "UNAUTHENTICATED_USER": None,
        "PAGE_SIZE": 100,
    },
)
django.setup()

from django.core.wsgi import get_wsgi_application  # noqa: E402
from django.db import connection, models  # noqa: E402
from django.urls import path  # noqa: E402
from rest_framework import generics, pagination, serializers  # noqa: E402


class Row(models.Model):
    data = models.JSONField()

    class Meta:
        app_label = "shop"


class RowSerializer(serializers.BaseSerializer):
    def to_representation(self, instance):
        return instance.data


def view(paginator, **options):
    paging = type("Paging", (paginator,), options)
    rows = Row.objects.order_by("id")
    return generics.ListAPIView.as_view(queryset=rows, serializer_class=RowSerializer, pagination_class=paging)


urlpatterns = [
    path("offset", view(pagination.LimitOffsetPagination)),
    path("page", view(pagination.PageNumberPagination)),
    path("cursor", view(pagination.CursorPagination, ordering="id")),
    path("capped-offset", view(pagination.LimitOffsetPagination, max_limit=100)),
    path("capped-page", view(pagination.PageNumberPagination, page_size_query_param="per_page", max_page_size=100)),
]


class Quiet(WSGIRequestHandler):
    def log_message(self, *args):
        pass


with connection.schema_editor() as editor:
    editor.create_model(Row)
Row.objects.bulk_create(Row(data=data) for data in json.loads(Path(sys.argv[1]).read_text()))
server = make_server("127.0.0.1", 0, get_wsgi_application(), handler_class=Quiet)
print(server.server_port, flush=True)
server.serve_forever()
