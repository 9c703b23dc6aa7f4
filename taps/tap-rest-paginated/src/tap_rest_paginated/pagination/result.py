"""Defines the result of paging, which a stream reports to the target and to the user."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from lakehouse_kit import ConnectorError, Proof


class Verdict(Struct, frozen=True):
    """What the completeness check concluded about one list, or about several lists of one stream."""

    proof: Proof
    longest_list: int = 0  # in rows
    has_paged: bool = False
    #: A list was one response with no sign of paging. That is an end signal only if another list had a next page.
    has_bare_response: bool = False
    #: Set if the longest list was one page of a usual size. The error is built on demand, as its remedy costs requests.
    full_page_error: Callable[[], ConnectorError] | None = None

    def __add__(self, other: "Verdict") -> "Verdict":
        longest = max(self, other, key=lambda one: (one.longest_list, bool(one.full_page_error)))
        has_paged = self.has_paged or other.has_paged
        return replace(
            longest,
            proof=max(self.proof, other.proof, key=list(Proof).index),  # the weakest
            has_paged=has_paged,
            has_bare_response=self.has_bare_response or other.has_bare_response,
            full_page_error=None if has_paged else longest.full_page_error,
        )


class PagingResult(Struct, frozen=True, kw_only=True):
    """What a read has found so far. The results of a stream's parents, date windows or passes add up with `+`."""

    requests: int = 0  # those that count toward max_pages
    duplicates: int = 0  # rows that came again with the same key, and were dropped
    updates: int = 0  # rows that came again in a newer version
    #: The API's count if it proves the read. For a capped or unfinished read, how many rows there are to get.
    source_rows: int | None = None
    is_capped: bool = False
    exceeds_total: bool = False
    has_single_use_links: bool = False
    verdict: Verdict | None = None  # None until a list has been read to its end

    def __add__(self, later: "PagingResult") -> "PagingResult":
        earlier, latest = self.source_rows, later.source_rows
        return PagingResult(
            requests=self.requests + later.requests,
            duplicates=self.duplicates + later.duplicates,
            updates=self.updates + later.updates,
            source_rows=None if earlier is None or latest is None else earlier + latest,
            is_capped=self.is_capped or later.is_capped,
            exceeds_total=self.exceeds_total or later.exceeds_total,
            has_single_use_links=self.has_single_use_links or later.has_single_use_links,
            verdict=self.verdict + later.verdict if self.verdict and later.verdict else self.verdict or later.verdict,
        )

    @property
    def proof(self) -> Proof:
        if self.verdict is None:  # a child stream with no parents has nothing to read
            return Proof.NONE if self.requests else Proof.END_SIGNAL
        is_unproven = self.is_capped or (self.verdict.has_bare_response and not self.verdict.has_paged)
        return Proof.NONE if is_unproven else self.verdict.proof

    @property
    def remarks(self) -> list[str]:
        """What the user should know about a read that has succeeded."""
        remarks = {
            f"Dropped {self.duplicates:,} duplicate rows, whose key came twice.": self.duplicates,
            "More records came than the API counted.": self.exceeds_total,
            "Each of the API's links works only once, so its pages were not rechecked.": self.has_single_use_links,
            "Stopped at the cap on pages, so this extract is partial.": self.is_capped,
        }
        return [remark for remark, applies in remarks.items() if applies]
