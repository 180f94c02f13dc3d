"""Parses `hf://OWNER/REPO[@REVISION][/PATH]`, the Hugging Face Hub's names for files."""

import re
from typing import NamedTuple
from urllib.parse import unquote

#: A slash in a revision is spelt `%2F`, but the Hub's own refs may be written out.
_ADDRESS = re.compile(
    r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/\d+|refs/convert/\w+|[^/]+))?(?:/(.*))?", re.DOTALL
)


class Address(NamedTuple):
    repository: str
    revision: str | None
    #: Empty for the whole repository.
    path: str


def parse_address(text: str) -> Address | None:
    found = _ADDRESS.fullmatch(text)
    return found and Address(found[1], found[2] and unquote(found[2]), found[3] or "")
