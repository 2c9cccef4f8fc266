import pytest

from engines.constraints.compiler import as_gbnf
from engines.llamacpp.preamble import Preamble
from engines.messages import ChoiceConstraint
from engines.templates.markup import Delimiters, Markup
from tests.support.schemas import allows

TAGS = Markup(header="AI:", reasoning=Delimiters("<t>\n", "\n</t>\n"), reasons=True)
CHANNELS = Markup(
    reasoning=Delimiters("<t>", "</t>AI:"), reasons=True, content=Delimiters("<final>")
)
TEXTS = ["Yes", "Hm <b>.</t>\nYes", "<t>Hm.</t>\nYes", "<t>Hm.</t>AI:<final>Yes", "<final>Yes"]


@pytest.mark.parametrize(
    ("prompt", "markup", "allowed"),
    [
        ("AI:", Markup(), [0]),
        ("AI:", TAGS, [0, 2]),
        ("AI:<t>\n", TAGS, [1, 2]),
        ("AI:<t>\n\n</t>\n", TAGS, [0]),
        ("AI:", CHANNELS, [3, 4]),
    ],
    ids=["none", "possible", "begun", "over", "channels"],
)
def test_a_grammar_allows_what_the_template_puts_before_an_answer(prompt, markup, allowed):
    grammar = Preamble.after(prompt, markup).before(as_gbnf(ChoiceConstraint(("Yes",))))
    assert [at for at, text in enumerate(TEXTS) if allows(grammar, text)] == allowed
