"""The string formats of JSON Schema and of pydantic, as patterns that parsers of each accept."""

from __future__ import annotations

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    rf"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    rf"|(?:0[13578]|1[02])-31)|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
)
_HOURS = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOURS}:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-]{_HOURS})"
_SECONDS = r"\d+(?:\.\d+)?S"
_CLOCK = rf"T(?:\d+H(?:\d+M)?(?:{_SECONDS})?|\d+M(?:{_SECONDS})?|{_SECONDS})"
_DURATION = rf"P(?:(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)(?:{_CLOCK})?|{_CLOCK}|\d+W)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _ipv6() -> str:
    """Eight groups, or fewer around a double colon. An IPv4 address may stand for the last two."""
    forms = [f"(?:{_GROUP}:){{6}}(?:{_GROUP}:{_GROUP}|{_IPV4})"]
    for before in range(8):
        ends = [f"(?:{_GROUP}:){{0,{6 - before}}}{_GROUP}"] if before < 7 else []
        ends += [f"(?:{_GROUP}:){{0,{5 - before}}}{_IPV4}"] if before < 6 else []
        forms.append(f"{':'.join([_GROUP] * before)}::(?:{'|'.join([*ends, ''])})")
    return f"(?:{'|'.join(forms)})"


_IPV6 = _ipv6()
_IPV4_PREFIX, _IPV6_PREFIX = r"(?:/(?:3[0-2]|[12]?\d))?", r"(?:/(?:12[0-8]|1[01]\d|[1-9]?\d))?"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_WORD}(?:\.{_WORD})*@{_LABEL}(?:\.{_LABEL})+"


def _uri(letters: str, relative: bool) -> str:
    """RFC 3986. `letters` are those allowed beyond ASCII."""

    def run(others: str, count: str = "*") -> str:
        return rf"(?:[a-zA-Z0-9._~!$&'()*+,;={letters}{others}-]|%{_HEX}{{2}}){count}"

    host = rf"//(?:{run(':')}@)?(?:\[{_IPV6}\]|{run('')})(?::\d*)?(?:/{run(':@/')})?"
    absolute = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{host}|/?(?:{run(':@', '')}{run(':@/')})?)"
    path = f"/(?:{run(':@', '')}{run(':@/')})?|{run('@', '+')}(?:/{run(':@/')})?"
    start = f"(?:{absolute}|{host}|{path}|)" if relative else absolute
    return rf"{start}(?:\?{run(':@/?')})?(?:#{run(':@/?')})?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(signs: str) -> str:
    digit = f"[a-zA-Z0-9{signs}]"
    return f"(?:{digit}{{4}})*(?:{digit}{{2}}==|{digit}{{3}}=)?"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "name-email": rf"{_EMAIL}|[\w .'-]+ <{_EMAIL}>",
    "hostname": rf"(?=.{{1,253}}$){_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4 + _IPV4_PREFIX,
    "ipv6interface": _IPV6 + _IPV6_PREFIX,
    "ipvanyinterface": f"{_IPV4}{_IPV4_PREFIX}|{_IPV6}{_IPV6_PREFIX}",
    "uri": _uri("", relative=False),
    "uri-reference": _uri("", relative=True),
    "iri": _uri("\xa0-\ud7ff", relative=False),
    "iri-reference": _uri("\xa0-\ud7ff", relative=True),
    "json-pointer": "(?:/(?:[^~]|~[01])*)?",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": r"-?\d+(?:/[1-9]\d*|\.\d+)?",
}
ANNOTATIONS = {"binary", "directory-path", "file-path", "password", "path", "unknown"}
"""Formats that say what a string is for, and allow any."""
