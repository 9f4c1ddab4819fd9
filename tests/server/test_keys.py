import socket

import pytest
from support import apis, scripted
from support.apis import APIS, body

from outcrop.config import Serving
from outcrop.errors import OutcropError
from outcrop.server import app
from outcrop.server.http.keys import api_keys

PAGE = "http://app.example"


@pytest.fixture
def client(tmp_path):
    (keys := tmp_path / "my kéys").write_bytes("\ufefftwo\r\n\r\n# a remark\r\n thrée \r\n".encode())
    with (
        apis.serving(api_key="one", api_key_file=keys, allow_origin=PAGE) as client,
        client.load(scripted.write_model(tmp_path / "m.gguf"), scripted.stand_in(script=b"ok")),
    ):
        yield client


def test_every_route_but_health_needs_a_key(client):
    routes = client.get("/openapi.json", headers={"x-api-key": "one"}).json()["paths"]
    calls = [(method, path) for path, methods in routes.items() for method in methods] + [("get", "/nothing")]
    opened = {path for method, path in calls if client.request(method, path).status_code != 401}
    assert (opened - {"/", "/web/{name}"}, len(calls) > 15) == ({"/health", "/v1/health"}, True)

    wrong = [{"Authorization": f"Bearer {key}"} for key in ("on", "onee", "ONE", "# a remark")] + [{"x-api-key": ""}]
    for api, path in APIS.items():
        refusals = [client.post(path, json=body(api), headers=headers) for headers in wrong]
        assert {(each.status_code, each.json()["error"]["type"]) for each in refusals} == {
            (401, "authentication_error")
        }
    assert client.runtime.loop.runs == []
    right = [{"Authorization": "bearer one"}, {"x-api-key": "thrée".encode()}]
    for headers in (*right, {"Authorization": "Bearer another", "x-api-key": "two"}):
        assert client.post(APIS["chat"], json=body("chat"), headers=headers).is_success

    preflight = client.options("/props", headers={"Origin": PAGE, "Access-Control-Request-Method": "GET"})
    for response, status in ((preflight, 200), (client.get("/props", headers={"Origin": PAGE}), 401)):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, PAGE)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "keys").write_text("one\nthrée\n", encoding, newline="\r\n")
    assert api_keys(Serving(api_key_file=tmp_path / "keys")) == ["one", "thrée"]


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), (b"\n# none\n", "no key"), (b"\xff", "UTF-8")])
def test_a_key_file_without_keys_does_not_leave_the_server_open(tmp_path, content, cause):
    if content:
        (tmp_path / "keys").write_bytes(content)
    with pytest.raises(OutcropError, match=f"{cause}.*--api-key-file"):
        app.Server(Serving(port=0, api_key_file=tmp_path / "keys"))


@pytest.mark.parametrize(("seems", "key", "warned"), [("0.0.0.0", (), 1), ("0.0.0.0", "k", 0), ("127.0.0.1", (), 0)])
def test_listening_beyond_loopback_without_a_key_is_loud(monkeypatch, caplog, seems, key, warned):
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: (seems, 1))  # it still listens on loopback only
    with app.Server(Serving(port=0, api_key=key)):
        assert caplog.text.count("NO API KEY") == warned
