import sys

import host_answers
import stub_comfy


def test_the_stub_answers_as_comfyui_does(ask, tmp_path, monkeypatch):
    real = ask("host_answers")
    for name, module in stub_comfy.modules(tmp_path).items():
        monkeypatch.setitem(sys.modules, name, module)
    assert host_answers.answers() == real
