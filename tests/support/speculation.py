"""Tiny models gain nothing from drafts, so the speculator would rightly make none."""

from octavo.engine.speculation.costs import Costs


def make_drafts_free(monkeypatch):
    monkeypatch.setattr(Costs, "step", lambda *_: 1.0)
    monkeypatch.setattr(Costs, "draft", lambda *_: 0.0)
