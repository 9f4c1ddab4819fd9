"""Routes of other servers that Outcrop lacks. Each says so, where an app would otherwise show a bare "Not Found"."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, HTTPException, Response

ONLY_TEXT = "Outcrop only generates text: it has no {}. Point the app at another server for that."
REASONS = {
    ONLY_TEXT.format("embeddings"): ("/v1/embeddings", "/embeddings", "/embedding", "/api/embed", "/api/embeddings"),
    ONLY_TEXT.format("reranking"): ("/v1/rerank", "/v1/reranking", "/rerank", "/reranking"),
    ONLY_TEXT.format("speech or transcription"): ("/v1/audio/{rest:path}",),
    ONLY_TEXT.format("image generation"): ("/v1/images/{rest:path}",),
    "Clients cannot download models. Run `outcrop pull` on the server's machine.": ("/api/pull",),
    "Clients cannot delete models. Run `outcrop rm` on the server's machine.": ("/api/delete",),
    "Outcrop has no Modelfiles and no registry. Send the system prompt and options with each request.": (
        "/api/create",
        "/api/copy",
        "/api/push",
        "/api/blobs/{rest:path}",
    ),
}

router = APIRouter(include_in_schema=False)


def _refuser(reason: str) -> Callable[[], Awaitable[Response]]:
    async def refuse() -> Response:
        raise HTTPException(404, reason)  # Clients would repeat the request after a 501.

    return refuse


for reason, paths in REASONS.items():
    for path in paths:
        router.add_api_route(path, _refuser(reason), methods=["POST", "DELETE"])
