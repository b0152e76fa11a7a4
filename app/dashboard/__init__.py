"""The dashboard at `/`. It renders the results of the service functions that the REST API calls."""

from fastapi import FastAPI

from app.dashboard import assets, fragments, pages, routing, sign_in

ROUTERS = (pages.router, fragments.router, fragments.admin_router, assets.router, sign_in.router)


def mount_dashboard(app: FastAPI) -> None:
    """Add the routes, the static files and the 404 page. None is in the OpenAPI document."""
    for router in ROUTERS:
        app.include_router(router, include_in_schema=False)
    app.mount("/dashboard/static", assets.StaticAssets(packages=[(__name__, "static")]))
    app.add_exception_handler(404, routing.handle_unknown_path)
