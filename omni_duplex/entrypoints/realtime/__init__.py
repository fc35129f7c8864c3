"""`/v1/realtime`: three wire dialects in front of core's one Session."""

from fastapi import APIRouter

from omni_duplex.entrypoints.service import Service


def router(service: Service) -> APIRouter:
    return APIRouter()
