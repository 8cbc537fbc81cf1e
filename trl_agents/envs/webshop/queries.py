"""Suggested searches for a policy that chooses from a list of actions. They use only the instruction's words."""

import re

_OPENING = re.compile(
    r"^(?:(?:hello|hi|please)\W+)*(?:find me|find|get me|buy me|show me|search for|i(?: am|'m)? looking for|i need"
    r"|i want|i(?: would|'d) like)\s+(?:to (?:buy|find|get|order)\s+)?(?:(?:an?|some)\s+)?"
)
_PRICE = re.compile(r",? and price lower than [\d.]+ dollars\W*$")
_OPTIONS = re.compile(r" with (?:(?! with )[^:,])+: .*")
_OPTION_NAME = re.compile(r"(?:^ with|, and) [^:,]+:")
_DETAILS = re.compile(r" (?:with|for|that|which) .*")


def suggest_queries(instruction: str) -> list[str]:
    """Return up to three queries, broadest first: the product, then with its details, then with its options."""
    text = " ".join(re.sub(r"[\[\]]", " ", instruction.lower()).split())
    request = _OPENING.sub("", _PRICE.sub("", text)) or text
    product = _OPTIONS.sub("", request)
    queries = [_DETAILS.sub("", product), product, product + _OPTION_NAME.sub("", request[len(product) :])]
    return list(dict.fromkeys(query.strip(" .,") or "product" for query in queries))
