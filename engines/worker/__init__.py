"""A serving engine built on a library that only loads, tokenises and generates.

A request becomes a `GenerationJob` (request, template, grammar, prompt), a driver makes its tokens on a
thread of its own (runner, drivers), and the tokens become events (answer, stops, parser). `core`
joins these into an `Instance`; `server` puts that on a socket when it needs its own process.

That process runs in ExLlama's environment, where Gearshift is not installed. So this package
imports only the standard library, the contracts in `engines`, numpy, and `REQUIREMENTS`.
"""

REQUIREMENTS = ("aiohttp>=3.9", "jinja2>=3.1.6", "llguidance>=1.7", "msgspec>=0.19")
