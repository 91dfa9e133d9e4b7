"""Run the sample stage's steps without a workflow, and give chat templates that behave like published ones."""

from winnow.data.sampling.decontaminate import BenchmarkOverlap
from winnow.data.sampling.sample import Drawing, draw
from winnow.data.sources.corpus import Corpus, ListedRows, open_file

import tiny

TOKENIZER = tiny.tokenizer()

_TEMPLATE = """{{ bos_token }}{% if tools %}[tools]{{ tools | tojson }}{% endif %}
{%- for m in messages %}[{{ m.role }}]{% if m.THOUGHT %}[thought]{{ m.THOUGHT }}[end]{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}[call {{ call.function.name }}]ARGUMENTS{% endfor %}{{ eos_token }}{% endfor %}"""


def template(arguments, thought="reasoning_content"):
    return _TEMPLATE.replace("ARGUMENTS", arguments).replace("THOUGHT", thought)


TEMPLATES = {
    "dict": template("{{ call.function.arguments | tojson }}"),
    "dict by items": template("{{ dict(call.function.arguments.items()) | tojson }}", "thinking"),
    "string": template("{{ '' + call.function.arguments }}", "reasoning"),
    "string as it is": template("{{ call.function.arguments }}"),
}


def listed(rows, **options):
    return Corpus([ListedRows("rows", rows)], **options)


def read(*paths, text_rows="line", **options):
    return Corpus([open_file(path, text_rows) for path in paths], **options)


def sample(corpus, tokenizer=TOKENIZER, **changes):
    usual = {"sequences": 10, "seq_len": 20, "packing": False, "seed": 1, "benchmarks": BenchmarkOverlap([])}
    return draw(corpus, tokenizer, Drawing(**usual | changes))


def texts(drawn):
    return TOKENIZER.batch_decode(drawn.sequences, skip_special_tokens=True)


def rendered(row, template=tiny.TEMPLATE, **options):
    """Return what the model reads of one row, and the warnings."""
    tokenizer = tiny.tokenizer(template)
    drawn = sample(listed([row], **options), tokenizer, seq_len=10**6)
    return tokenizer.decode(drawn.sequences[0]), list(drawn.warnings)
