"""HTTP in and out: routes, guards, errors and the API's dialects."""
