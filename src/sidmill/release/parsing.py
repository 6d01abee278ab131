"""An ID as a user or a model writes it."""

import re
from collections.abc import Sequence

from sidmill.errors import InputError, quoted
from sidmill.ids import LETTERS

MAX_ID_CHARACTERS = 1024

_TOKEN = re.compile(r"(?:s_)?(?:([a-z])_)?([0-9]{1,9})")


def parse_id(text: str, sizes: Sequence[int]) -> list[int]:
    """The codes of an ID or prefix, given as tokens, as OpenOneRec's text, as a JSON list or as bare numbers."""
    bare = re.sub(r"<\|sid_(begin|end)\|>", " ", text[:MAX_ID_CHARACTERS])
    found = [_TOKEN.fullmatch(word) for word in re.findall(r"""[^\s<>,"'\[\]()]+""", re.sub(r"(?<=\d)-", " ", bare))]
    matches = [match for match in found if match]
    if not found or len(matches) < len(found) or len(text) > MAX_ID_CHARACTERS:
        raise InputError(f'{quoted(text)} is not an ID or the start of one. Write it as "<a_12><b_3>" or as "12,3".')
    if len(matches) > len(sizes):
        raise InputError(f"{quoted(text)} has {len(matches)} tokens, but the IDs of this release have {len(sizes)}.")
    for number, (match, letter, size) in enumerate(zip(matches, LETTERS, sizes, strict=False), 1):
        if match[1] not in (None, letter) or int(match[2]) >= size:
            raise InputError(f"{quoted(text)}: token {number} must be one of <{letter}_0> to <{letter}_{size - 1}>.")
    return [int(match[2]) for match in matches]
