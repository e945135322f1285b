import subprocess

import pytest

from daemon.service.example_request import example_request
from endpoints.http.keys import read_keys

ANN, BO, OLD, ADMIN = (digit * 32 for digit in "abcd")


@pytest.mark.parametrize(
    ("api_keys", "expected"),
    [
        (f"api_key: {ANN}", ANN),
        (f"api_key:\n  # old: {OLD}\n  ann: {ANN}\n  bo: {BO}", ANN),
        (f"api_key:\n  ann: {{key: {ANN}, models: [other]}}\n# admin_key: {OLD}", ADMIN),
        ("api_key:\n  ann: {key: sk-ann, models: [other]}", ADMIN),
        ("api_key:", ADMIN),
        ("api_key: {ann: sk-ann}", "from the shell"),
    ],
)
def test_the_command_finds_a_key_that_may_use_the_model_and_holds_none(tmp_path, api_keys, expected):
    (keys_file := tmp_path / "the team's keys.yml").write_text(f"{api_keys}\nadmin_key: {ADMIN}\n")
    keys = read_keys(keys_file)
    command = example_request("http://127.0.0.1:5000", "tiny", True, keys, keys_file)
    script = f"""API_KEY='from the shell'; curl() {{ printf '%s\\n' "$@"; }}; {command}"""
    assert f"Authorization: Bearer {expected}\n" in subprocess.check_output(["sh", "-c", script], text=True)
    assert not any(key in command for key in (*keys.api_keys, keys.admin_key))
