//! The dashboard. The browser gets an empty frame, and asks for each page with its session as a bearer token. No cookie
//! is set, so no other site can make a request in the user's name, and no other port of this host learns the session.
//! Pages and forms go through the API's handlers, and so through the same checks.

mod agreements;
mod audit;
mod balances;
mod calendar;
mod contracts;
mod federation;
mod guests;
mod jobs;
mod map;
mod parts;
mod printed;
mod quotas;
mod search;
mod tenants;

use std::sync::Arc;

use axum::Router;
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY};
use axum::routing::{get, post};

use super::sessions;
use crate::daemon::Daemon;

type Routes = Router<Arc<Daemon>>;

const CONFINEMENT: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const STYLE: &str = concat!(include_str!("../charts.css"), include_str!("dashboard/dashboard.css"));

pub(super) fn for_anyone() -> Routes {
    let asset = |kind: &'static str, text: &'static str| {
        let headers =
            [(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, CONFINEMENT), (REFERRER_POLICY, "no-referrer")];
        get(async move || (headers, text))
    };
    Routes::new()
        .route("/", asset("text/html; charset=utf-8", include_str!("dashboard/frame.html")))
        .route("/dashboard.css", asset("text/css", STYLE))
        .route("/dashboard.js", asset("text/javascript", include_str!("dashboard/dashboard.js")))
        .route("/view.js", asset("text/javascript", include_str!("dashboard/view.js")))
        .route("/dashboard/sign-in", post(sessions::sign_in))
}

pub(super) fn for_users() -> Routes {
    Routes::new()
        .route("/dashboard/sign-out", post(sessions::sign_out))
        .route("/dashboard/", get(federation::show))
        .route("/dashboard/calendar", get(calendar::show))
        .route("/dashboard/jobs", get(jobs::list))
        .route("/dashboard/jobs/{id}", get(jobs::show))
        .route("/dashboard/jobs/{id}/cancel", post(jobs::cancel))
        .route("/dashboard/agreements", get(agreements::list))
        .route("/dashboard/agreements/{id}", get(agreements::show))
        .route("/dashboard/quotas", get(quotas::list).post(quotas::set))
        .route("/dashboard/quotas/edit", get(quotas::edit))
        .route("/dashboard/balances", get(balances::show))
        .route("/dashboard/contracts", get(contracts::list))
        .route("/dashboard/contracts/{id}", get(contracts::show))
}

pub(super) fn for_admins() -> Routes {
    Routes::new()
        .route("/dashboard/agreements/{id}/accept", post(agreements::accept))
        .route("/dashboard/agreements/{id}/reject", post(agreements::reject))
        .route("/dashboard/agreements/{id}/counter", post(agreements::counter))
        .route("/dashboard/guests", get(guests::list))
        .route("/dashboard/guests/{id}", get(guests::show))
        .route("/dashboard/guests/{id}/cancel", post(guests::cancel))
        .route("/dashboard/audit", get(audit::show))
}
