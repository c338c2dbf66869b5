"""Published models, by default settings, against sentence-transformers and transformers."""

import numpy as np
import pytest

from octavo import LLM
from tests.support.server_process import ServerProcess
from tests.support.tiny_poolers import data, run_oracle

TEXTS = [
    "Owls hunt at night.",
    "query: how much protein should a runner eat?",
    "Die Eule jagt nachts, 猫头鹰在夜间捕食。 Ça va très bien 🦉",
    "  Spaces,\ttabs and\nnew lines  ",
    "",
    " ".join(f"On day {day} the river rose by {day * 7 % 13} centimetres." for day in range(7)),
]
EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.full),
    pytest.param("intfloat/e5-small-v2", marks=pytest.mark.full),
    pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=pytest.mark.full),
]


def errors(ours, theirs):
    return np.linalg.norm(np.array(ours) - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embedders_through_the_openai_client(name):
    from sentence_transformers import SentenceTransformer

    llm = LLM(name)
    with ServerProcess(name) as server:
        theirs = SentenceTransformer(name, device="cpu").encode(TEXTS)
        ours = [item.embedding for item in server.ready().client.embeddings.create(model=name, input=TEXTS).data]
    assert [llm.embed(text)[0].outputs.embedding for text in TEXTS] == ours
    rounded = np.array(data(LLM(name, quantization="int8").embed(TEXTS)))
    cosines = (rounded * theirs).sum(1) / np.linalg.norm(rounded, axis=1) / np.linalg.norm(theirs, axis=1)
    print(f"{name}: largest error {errors(ours, theirs).max():.1e}, least int8 cosine {cosines.min():.5f}")
    assert errors(ours, theirs).max() < 5e-3
    assert cosines.min() > 0.995


@pytest.mark.full
def test_a_cross_encoder_ranks_as_sentence_transformers_does():
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "When do owls hunt?"
    ours = np.array([output.outputs.score for output in LLM(name).score(query, TEXTS)])
    theirs = CrossEncoder(name, device="cpu").predict([(query, text) for text in TEXTS])
    print(f"{name}: largest gap {abs(ours - theirs).max():.1e}")
    assert ours.argsort().tolist() == theirs.argsort().tolist()
    np.testing.assert_allclose(ours, theirs, rtol=5e-3)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "head", "wanted"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "Sequence", {"POSITIVE", "NEGATIVE"}),
        ("dslim/bert-base-NER", "Token", {"B-PER", "I-PER", "B-LOC", "O"}),
    ],
)
def test_classifiers(name, head, wanted):
    import transformers
    from scipy.special import softmax

    given = ["Ada Lovelace wrote a wonderful paper in London.", "What a dull film.", *TEXTS]
    llm, found, gap = LLM(name), set(), 0
    oracle = getattr(transformers, f"AutoModelFor{head}Classification").from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text, output in zip(given, llm.encode(given), strict=True):
        assert output.prompt_token_ids == tokenizer.encode(text)
        ours, theirs = np.atleast_2d(output.outputs.data, softmax(run_oracle(oracle, output.prompt_token_ids), -1))
        labels = [llm.llm_engine.info.model.pooling.labels[index] for index in ours.argmax(1)]
        assert labels == [oracle.config.id2label[index] for index in theirs.argmax(1)]
        found, gap = found.union(labels), max(gap, abs(ours - theirs).max())
    print(f"{name}: largest gap {gap:.1e}")
    assert gap < 5e-3
    assert wanted <= found


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["answerdotai/ModernBERT-base", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
)
def test_masked_language_models(name):
    from transformers import AutoModel

    oracle = AutoModel.from_pretrained(name)
    outputs = LLM(name, pooler_config={"pooling_type": "MEAN", "use_activation": False}).embed(
        [*TEXTS[:3], TEXTS[-1] * 2]
    )
    theirs = np.array([run_oracle(oracle, output.prompt_token_ids).mean(0) for output in outputs])
    print(f"{name}: largest error {errors(data(outputs), theirs).max():.1e}")
    assert errors(data(outputs), theirs).max() < 5e-3
