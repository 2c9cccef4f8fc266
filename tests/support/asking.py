"""Requests for an `Instance`, and its answers checked against the contract."""

from engines.messages import Delta, Finish, Generation


def chat(content, *, prefix="", adapter=None, constraint=None, **fields):
    """A greedy request. `content` is a user's text, or a list of messages."""
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    body = {"messages": messages, "temperature": 0, "max_tokens": 8, **fields}
    return Generation("chat", body, prefix, adapter, constraint=constraint)


def completion(prompt, *, prefix="", constraint=None, **fields):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 8, **fields}
    return Generation("completion", body, prefix, constraint=constraint)


class Reply:
    def __init__(self, events):
        *self.deltas, self.finish = events
        assert isinstance(self.finish, Finish)
        assert all(isinstance(delta, Delta) and delta != Delta() for delta in self.deltas)
        self.usage = self.finish.usage
        self.text = "".join(delta.text for delta in self.deltas)
        self.reasoning = "".join(delta.reasoning for delta in self.deltas)
        self.logprobs = [token for delta in self.deltas for token in delta.logprobs]
        self.calls = []
        for piece in (piece for delta in self.deltas for piece in delta.tool_calls):
            if piece.index == len(self.calls):
                assert piece.id and piece.name
                self.calls.append({"id": piece.id, "name": piece.name, "arguments": ""})
            else:
                assert (piece.id, piece.name) == (None, None)
            self.calls[piece.index]["arguments"] += piece.arguments
        assert len({call["id"] for call in self.calls}) == len(self.calls)


async def ask(instance, request):
    return Reply([event async for event in instance.generate(request)])
