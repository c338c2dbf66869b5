"""lm-eval scores a model through the server as it does through transformers."""

import json

import pytest

from octavo.checkpoint.source import ModelSource
from tests.support.server_process import ServerProcess

pytestmark = pytest.mark.full

# The first choice is the right one. Some questions are beyond a small model, so the scores are neither 0 nor 1.
QUESTIONS = [
    ("The capital of France is", ["Paris", "Madrid", "a large owl"]),
    ("Water freezes at zero degrees", ["Celsius", "Fahrenheit", "north"]),
    ("The opposite of hot is", ["cold", "warm", "soup"]),
    ("Seventeen times three is", ["fifty-one", "ten", "twenty"]),
    ("A spider has this many legs:", ["eight", "four", "two"]),
    ("The capital of Burkina Faso is", ["Ouagadougou", "Bamako", "Yaoundé"]),
    ("A sheet folded three times has this many leaves:", ["eight", "three", "one"]),
    ("Bees make", ["honey", "milk", "crème brûlée"]),
]


def tasks(folder):
    data = folder / "questions.jsonl"
    data.write_text("\n".join(json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "{{text}}",
    }
    choose = {
        "task": "choose",
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    write = {
        "task": "write",
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    }
    return [shared | choose, shared | write]


def test_local_completions_agrees_with_transformers(smollm, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    def evaluate(back_end, **settings):
        manager = TaskManager(include_defaults=False)
        run = simple_evaluate(back_end, settings, tasks(tmp_path), task_manager=manager, batch_size=8, device="cpu")
        scores = run["results"]["choose"]["acc,none"], run["results"]["write"]["exact_match,none"]
        pairs = [pair for sample in run["samples"]["choose"] for pair in sample["filtered_resps"]]
        texts = [sample["filtered_resps"] for sample in run["samples"]["write"]]
        print(back_end, scores)
        return (scores, texts, [is_greedy for _, is_greedy in pairs]), [logprob for logprob, _ in pairs]

    folder = str(ModelSource(smollm).metadata_folder())
    with ServerProcess(smollm, "--max-model-len", 512) as server:
        expected, expected_logprobs = evaluate("hf", pretrained=folder, dtype="float32")
        url = f"{server.ready().url}/v1/completions"
        served, logprobs = evaluate("local-completions", model=smollm, tokenizer=folder, base_url=url)
    assert served == expected
    assert logprobs == pytest.approx(expected_logprobs, abs=0.02)
    assert all(0 < score < 1 for score in expected[0])
