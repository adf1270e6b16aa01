//! The OpenAPI document, and what tells it about bodies that are not JSON.

use std::marker::PhantomData;
use std::sync::LazyLock;

use aide::generate::GenContext;
use aide::openapi::{self, MediaType, OpenApi, Operation, RequestBody, SecurityScheme};
use aide::{OperationInput, OperationOutput};
use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use intertie_api_types::site::ErrorBody;
use serde_json::{Value, json};

use super::{Failure, Given, Params};

pub(super) trait Media {
    const TYPE: &str;
}

macro_rules! media {
    ($($name:ident $type:literal),*) => {$(
        pub(super) struct $name;

        impl Media for $name {
            const TYPE: &str = $type;
        }
    )*};
}

media!(
    Bytes "application/octet-stream",
    JsonFile "application/json",
    JsonLines "application/jsonl",
    EventStream "text/event-stream",
    Exposition "text/plain; version=0.0.4; charset=utf-8"
);

/// An answer that has a format of its own.
pub(super) struct Raw<M>(Response, PhantomData<M>);

impl<M> Raw<M> {
    pub(super) fn new(answer: impl IntoResponse) -> Self {
        Self(answer.into_response(), PhantomData)
    }
}

impl<M: Media> IntoResponse for Raw<M> {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, M::TYPE)], self.0).into_response()
    }
}

impl<M: Media> OperationOutput for Raw<M> {
    type Inner = ();

    fn inferred_responses(_: &mut GenContext, _: &mut Operation) -> Vec<(Option<u16>, openapi::Response)> {
        let content = [(M::TYPE.into(), MediaType::default())].into();
        vec![(Some(200), openapi::Response { content, ..Default::default() })]
    }
}

/// A file as a request's body, of any size.
pub(super) struct Upload(pub(super) Body);

impl<S: Sync> FromRequest<S> for Upload {
    type Rejection = std::convert::Infallible;

    async fn from_request(request: Request, _: &S) -> Result<Self, Self::Rejection> {
        Ok(Self(request.into_body()))
    }
}

impl OperationInput for Upload {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        let content = [(Bytes::TYPE.into(), MediaType::default())].into();
        aide::operation::set_body(context, operation, RequestBody { content, ..Default::default() });
    }
}

impl<T: schemars::JsonSchema> OperationInput for Given<T> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        axum::Json::<T>::operation_input(context, operation);
    }
}

impl<T: schemars::JsonSchema> OperationInput for Params<T> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        axum::extract::Query::<T>::operation_input(context, operation);
    }
}

impl OperationOutput for Failure {
    type Inner = ErrorBody;
}

fn document(routes: super::routes::Routes) -> Value {
    let mut api = OpenApi::default();
    let bearer = SecurityScheme::Http {
        scheme: "bearer".into(),
        bearer_format: None,
        description: Some("A site token, or a trusted issuer's. The Unix socket needs none.".into()),
        extensions: Default::default(),
    };
    drop(routes.finish_api_with(&mut api, |api| {
        api.title("Intertie")
            .version("1")
            .security_scheme("token", bearer)
            .security_requirement("token")
            .default_response_with::<axum::Json<ErrorBody>, _>(|error| error.description("An error"))
    }));
    let mut document = json!(api);
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in item.as_object_mut().into_iter().flatten() {
            let words = path.split(|c: char| !c.is_alphanumeric()).filter(|word| !["", "v1"].contains(word));
            operation["operationId"] = words.fold(method.clone(), |id, word| id + "_" + word).into();
            if operation["tags"][0] == "anyone" {
                operation["security"] = json!([]);
            }
        }
        // Handlers take these by position, so their names are only in the path.
        let names = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
        let parameter =
            |name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } });
        item["parameters"] = names.map(parameter).collect();
    }
    document
}

pub(crate) static OPENAPI: LazyLock<String> =
    LazyLock::new(|| format!("{:#}\n", document(super::routes::documented())));

pub(super) async fn show() -> Raw<JsonFile> {
    Raw::new(OPENAPI.as_str())
}

/// The router cannot tell `{id}:cancel` from `{id}`, so that call gets its own path only here.
pub(super) async fn show_tes() -> Raw<JsonFile> {
    static TEXT: LazyLock<String> = LazyLock::new(|| {
        let mut document = document(super::routes::for_tes());
        let task = &mut document["paths"]["/ga4gh/tes/v1/tasks/{id}"];
        let cancel = json!({ "parameters": task["parameters"], "post": task["post"] });
        task.as_object_mut().map(|methods| methods.remove("post"));
        document["paths"]["/ga4gh/tes/v1/tasks/{id}:cancel"] = cancel;
        format!("{document:#}\n")
    });
    Raw::new(TEXT.as_str())
}
