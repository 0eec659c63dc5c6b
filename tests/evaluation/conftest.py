import pytest
import transformers

from kvcodec.evaluation.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    """SmolLM2's, with a template that marks each turn by its role."""
    loaded = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    loaded.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )
    return Tokenizer(loaded)
