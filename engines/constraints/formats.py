"""A pattern for each `format` that validators check. Each admits only what they all accept."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_MONTH_AND_DAY = (
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
)
_DATE = rf"(?!0000)(\d{{4}}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5]\d(\.\d{{1,6}})?(Z|[+-]{_HOUR_AND_MINUTE})"

_N = r"\d{1,6}"
_HOURS = rf"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_DAYS = rf"({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)"

_LABEL = r"[A-Za-z0-9]+(-[A-Za-z0-9]+)*"
_DOMAIN = rf"({_LABEL}\.)+[A-Za-z]{{2,24}}"
_EMAIL = rf"[\w+-]+(\.[\w+-]+)*@{_DOMAIN}"

_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [f"({_GROUP}:){{7}}{_GROUP}", f"::({_GROUP}(:{_GROUP}){{0,6}})?", f"({_GROUP}:){{7}}:"]
    + [f"({_GROUP}:){{{n}}}(:|(:{_GROUP}){{1,{7 - n}}})" for n in range(1, 7)]
)

_IN_PATH = rf"([\w.~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_PATH = rf"(/({_IN_PATH}+(/{_IN_PATH}*)*)?)?"
_QUERY = rf"(\?({_IN_PATH}|[/?])*)?(#({_IN_PATH}|[/?])*)?"
_HOST = rf"{_LABEL}(\.{_LABEL})*(:[1-9]\d{{0,3}})?"
_URI = rf"([a-z][a-z0-9+]{{0,15}}://{_HOST}|(mailto|urn|tel):{_IN_PATH}+|file://){_PATH}{_QUERY}"
_POINTER = "(/([^/~]|~[01])*)*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_N}W)",
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    **dict.fromkeys(("hostname", "idn-hostname"), rf"{_LABEL}(\.{_LABEL})*"),
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": _IPV6,
    **dict.fromkeys(("uri", "iri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), rf"{_URI}|[\w.~-]*{_PATH}{_QUERY}"),
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d{{0,5}})(#|{_POINTER})",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},  # pydantic's
}
