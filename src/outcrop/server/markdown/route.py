"""`POST /markdown`, whose body is the text itself. Its format belongs to the web page."""

from fastapi import APIRouter, HTTPException, Request, Response

from outcrop.server.markdown.worker import Worker

MAX_BYTES = 256 << 10


def create_router() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    worker = Worker()

    @router.post("/markdown")
    async def render(request: Request) -> Response:
        body = await request.body()
        if len(body) > MAX_BYTES:
            raise HTTPException(413, f"The text is over the limit of {MAX_BYTES >> 10} KiB. Show it as it is.")
        blocks = await worker.render(body.decode(errors="replace"))
        if blocks is None:
            raise HTTPException(422, "The text could not be formatted in time. Show it as it is.")
        return Response(blocks, media_type="application/json")

    return router
