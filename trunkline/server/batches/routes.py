"""All routes of files and batches. Including the router also runs the batches."""

from fastapi import APIRouter

from trunkline.server.batches import anthropic_routes, file_routes, openai_routes
from trunkline.server.batches.runner import run_batches

router = APIRouter(lifespan=run_batches)
for module in (file_routes, openai_routes, anthropic_routes):
    router.include_router(module.router)
