//! One shape for every error.

use axum::Json;
use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use intertie_api_types::site::{ErrorBody, Problem, RefusalView};
use intertie_core::Site;
use intertie_protocol::{Outlook, Refusal, SiteId, Span};
use serde::de::DeserializeOwned;

pub(super) struct Failure(StatusCode, pub(super) Problem);

impl Failure {
    pub(super) fn new(status: StatusCode, code: &str, message: impl ToString) -> Self {
        Self(status, Problem { code: code.into(), message: message.to_string(), refusals: vec![] })
    }

    pub(super) fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid", message)
    }

    /// Says where in a document the mistake is.
    pub(super) fn at(mut self, place: &str) -> Self {
        self.1.message = format!("{place}: {}", self.1.message);
        self
    }

    pub(super) fn forbidden(message: impl ToString) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", message)
    }

    pub(super) fn missing(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, "missing", message)
    }

    pub(super) fn refused(message: impl ToString, refusals: Vec<RefusalView>) -> Self {
        Self(StatusCode::CONFLICT, Problem { code: "refused".into(), message: message.to_string(), refusals })
    }

    /// With the earliest start that any of the sites has named.
    pub(super) fn refused_by(site: &Site, message: &str, refusals: Vec<(SiteId, Refusal)>) -> Self {
        let start = |(_, refusal): &(_, Refusal)| {
            if let Outlook::Later(start) = refusal.outlook { start } else { None }
        };
        let hint = refusals
            .iter()
            .filter_map(start)
            .min()
            .map(|start| format!("; it would fit from {:.0}", start + Span(999)));
        let views = refusals.into_iter().map(|(id, refusal)| RefusalView::of(site.name_of(id), refusal));
        Self::refused(format!("{message}{}", hint.unwrap_or_default()), views.collect())
    }

    /// Another site's words get no line of their own.
    pub(super) fn refusal(site: String, mut refusal: Refusal) -> Self {
        refusal.reason = refusal.reason.replace('\n', " ");
        Self::refused(refusal.reason.clone(), vec![RefusalView::of(site, refusal)])
    }

    /// Another site is away, which is no fault of this one.
    pub(super) fn unanswered(message: impl ToString) -> Self {
        Self::new(StatusCode::FAILED_DEPENDENCY, "unanswered", message)
    }

    pub(super) fn failed(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "failed", message)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let challenge = (self.0 == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        (self.0, challenge, Json(ErrorBody { error: self.1 })).into_response()
    }
}

/// Gives the router's own errors, such as a wrong method, the shape of the others. It also keeps a browser from
/// storing an answer, or taking a job's output for a page.
pub(super) async fn in_one_shape(mut response: Response) -> Response {
    let is_json = response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    if response.status().is_client_error() && !is_json {
        let message = match response.status() {
            StatusCode::METHOD_NOT_ALLOWED => "the route does not take this method",
            _ => "the path is not text in UTF-8",
        };
        response = Failure::new(response.status(), "invalid", message).into_response();
    }
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

/// A JSON body.
pub(super) struct Given<T>(pub(super) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Given<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Result<Self, Failure> {
        let body = Json::from_request(request, state).await;
        body.map(|Json(body)| Self(body))
            .map_err(|error| Failure::new(error.status(), "invalid", error.body_text()))
    }
}

/// A query string.
pub(super) struct Params<T>(pub(super) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Params<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(params)| Self(params))
            .map_err(|error| Failure::invalid(error.body_text()))
    }
}
