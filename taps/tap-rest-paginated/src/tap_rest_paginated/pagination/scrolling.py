"""A scroll token stays the same while the API moves on, so a retry gets the page after the one that was lost."""

from lakehouse_kit import ConnectorError
from tap_rest_paginated.pagination.completeness import ReadRows
from tap_rest_paginated.pagination.course import Course
from tap_rest_paginated.pagination.paginators import Request
from tap_rest_paginated.pagination.readings import Reading
from tap_rest_paginated.pagination.seen_rows import SeenRows
from tap_rest_paginated.response import conventions


class ScrollRetries:
    """Fails a scroll in which a request was retried, unless the API's total shows that no page was lost."""

    def __init__(self, course: Course) -> None:
        self._course = course
        self._retried: tuple[Request, Reading] | None = None

    def note(self, request: Request, reading: Reading) -> None:
        course = self._course
        if course.paginator.counts or len(course.trail) < 2:  # a retry of the first request starts a new scroll
            return
        if reading.page.response.is_retry:
            self._retried = request, reading
        if self._retried and course.is_scrolling and course.ledger.total is None:
            raise _may_have_skipped(course.ledger)

    def check(self, read_rows: ReadRows) -> None:
        """At the end of the list."""
        course, ledger = self._course, self._course.ledger
        if not self._retried or ledger.source_rows is not None:
            return
        if course.is_scrolling or (len(course.trail) == 2 and self._may_be_a_scroll(*self._retried, read_rows)):
            raise _may_have_skipped(ledger)

    def _may_be_a_scroll(self, request: Request, reading: Reading, read_rows: ReadRows) -> bool:
        """The list ended on its first token, so nothing has shown whether that names a place or is a scroll's."""
        course = self._course
        if conventions.steps_by_position(course.trail[0].call.values(), request.call.values()):
            return False
        if not reading.rows:
            following = course.paginator.after(request, reading.page)
            return course.ledger.total is None and (not following or following.call == request.call)
        try:
            return not read_rows(request.call, True)  # a scroll that has ended has no rows left
        except ConnectorError:
            return True


def _may_have_skipped(ledger: SeenRows) -> ConnectorError:
    problem = "a request was retried, and a scroll token moves on with each request, so a page may be missing"
    if ledger.total is None:
        return ConnectorError(f"{problem}.", "Run again. If the API can give a total, set total_path to check it.")
    return ConnectorError(
        f"{problem}: the API reports {ledger.total:,} records, and {ledger.rows:,} came.", "Run again."
    )
