import pytest


@pytest.fixture(autouse=True)
def no_real_service(monkeypatch):
    """No test can find a real key, whatever the developer's shell holds."""
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "GEMINI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
