//! The routes of GA4GH TES.

mod admission;
mod delivery;
mod driver;
mod errands;
mod images;
mod inputs;
mod views;

use std::sync::Arc;

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use intertie_runner::deputy::Proxy;
use intertie_runner::mandate::Mandate;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IntoDeserializer;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use self::views::View;
use super::access::{Caller, Who};
use super::{Answer, Failure, Given, Params, State};
use crate::daemon::Daemon;
use crate::tes::document::{self, Cancelled, Created, Listed, Task};
use crate::tes::storage::Allowed;
use crate::tes::{Head, PARAMETERS, Record};
use crate::tokens::Right;

const USUAL_PAGE: usize = 256;
const LARGEST_PAGE: usize = 2047;
/// A page ends early once its tasks have so many bytes.
const MOST_PAGE_BYTES: u64 = 16 << 20;

/// Takes up the tasks that an earlier run of the daemon has left.
pub(super) fn resume(daemon: &Arc<Daemon>) {
    daemon.tasks.open_ones().rev().for_each(|head| driver::start(daemon.clone(), head));
}

fn unstored(error: std::io::Error) -> Failure {
    match intertie_host::disk::is_full(&error) {
        true => Failure::new(StatusCode::INSUFFICIENT_STORAGE, "disk-full", "the site's disk is full"),
        false => Failure::failed(format!("the task's file cannot be used: {error}")),
    }
}

fn find(daemon: &Daemon, caller: &Caller, right: Right, id: &str) -> Result<Head, Failure> {
    caller.may(right)?;
    let head = daemon.tasks.head(id).filter(|head| caller.owns(&head.user));
    head.ok_or_else(|| Failure::missing("you have no task here with this id"))
}

pub(super) async fn service_info(daemon: State, caller: Who) -> Answer<Value> {
    let (config, name) = (&daemon.loaded().config, daemon.net.name().to_string());
    let lent = |proxy: Proxy| {
        let mandate = proxy.mandate.and_then(|path| Mandate::read(&std::fs::File::open(path).ok()?).ok());
        format!(
            "file://{}",
            mandate.map_or("/".into(), |(mandate, _)| mandate.folder().display().to_string())
        )
    };
    let files = errands::proxy_of(&daemon, &caller.as_owner(&daemon)?).map(lent);
    let storage: Vec<_> =
        files.into_iter().chain(Allowed::for_user(&config.storage, &caller.user).urls()).collect();
    Ok(Json(json!({
        "id": daemon.net.id().to_string(),
        "name": format!("Intertie site {name}"),
        "type": { "group": "org.ga4gh", "artifact": "tes", "version": "1.1.0" },
        "organization": { "name": name, "url": config.api_url().unwrap_or("http://localhost".into()) },
        "version": env!("CARGO_PKG_VERSION"),
        "storage": storage,
        "tesResources_backend_parameters": PARAMETERS,
    })))
}

pub(super) async fn create(daemon: State, caller: Who, Given(task): Given<Task>) -> Answer<Created> {
    caller.may(Right::Create)?;
    let owner = caller.as_owner(&daemon)?;
    let task = admission::admit(&daemon, (&caller.user, &owner), task).await;
    let record = Record::new(
        caller.user.clone(),
        owner,
        task.map_err(|error| Failure::invalid(format!("{error:#}")))?,
    );
    let most_open = *daemon.loaded().config.limits.user_jobs.get_ref();
    let added = block_in_place(|| daemon.tasks.add(&record, most_open)).map_err(unstored)?;
    added.map_err(|limit| Failure::new(StatusCode::TOO_MANY_REQUESTS, "limit", limit))?;
    driver::start(daemon.0, record.head.clone());
    Ok(Json(Created { id: record.head.id }))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Viewing {
    #[serde(default)]
    view: View,
}

pub(super) async fn show(
    daemon: State,
    caller: Who,
    Path(id): Path<String>,
    Params(Viewing { view }): Params<Viewing>,
) -> Answer<Task> {
    let head = find(&daemon, &caller, Right::Read, &id)?;
    views::of(&daemon, head, view).await.map(Json).map_err(unstored)
}

pub(super) async fn cancel(daemon: State, caller: Who, Path(named): Path<String>) -> Answer<Cancelled> {
    let id = named
        .strip_suffix(":cancel")
        .ok_or_else(|| Failure::missing("a task is cancelled at /tasks/ID:cancel"))?;
    let head = find(&daemon, &caller, Right::Cancel, id)?;
    block_in_place(|| daemon.tasks.cancel(&head.id)).map_err(unstored)?;
    Ok(Json(Cancelled {}))
}

/// The query of a listing.
#[derive(Default, JsonSchema)]
#[schemars(default)]
pub(super) struct Filter {
    name_prefix: String,
    state: Option<document::State>,
    tag_key: Vec<String>,
    tag_value: Vec<String>,
    page_size: Option<u16>,
    page_token: Option<String>,
    view: View,
}

/// The usual reader of queries takes no key twice.
impl<'de> Deserialize<'de> for Filter {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut filter = Self::default();
        for (key, value) in Vec::<(String, String)>::deserialize(from)? {
            match key.as_str() {
                "tag_key" => filter.tag_key.push(value),
                "tag_value" => filter.tag_value.push(value),
                _ if value.is_empty() => {}
                "name_prefix" => filter.name_prefix = value,
                "state" => filter.state = Some(document::State::deserialize(value.into_deserializer())?),
                "view" => filter.view = View::deserialize(value.into_deserializer())?,
                "page_token" => filter.page_token = Some(value),
                "page_size" => {
                    let size = value.parse().ok().filter(|size| usize::from(*size) <= LARGEST_PAGE);
                    filter.page_size = Some(
                        size.ok_or_else(|| serde::de::Error::custom("`page_size` is a number below 2048"))?,
                    );
                }
                _ => return Err(serde::de::Error::custom(format!("the parameter {key:?} is not supported"))),
            }
        }
        Ok(filter)
    }
}

impl Filter {
    fn passes(&self, head: &Head) -> bool {
        let values = self.tag_value.iter().map(String::as_str).chain(std::iter::repeat(""));
        let has = |(key, wanted): (&String, &str)| {
            head.tags.get(key).is_some_and(|value| wanted.is_empty() || value == wanted)
        };
        head.name.starts_with(&self.name_prefix)
            && self.state.is_none_or(|state| state == head.state)
            && self.tag_key.iter().zip(values).all(has)
    }
}

/// The newest come first.
pub(super) async fn list(daemon: State, caller: Who, Params(filter): Params<Filter>) -> Answer<Listed> {
    caller.may(Right::Read)?;
    let size = filter.page_size.filter(|size| *size > 0).map_or(USUAL_PAGE, usize::from);
    let found = daemon.tasks.newest(filter.page_token.as_deref(), size + 1, |head| {
        caller.owns(&head.user) && filter.passes(head)
    });
    let (mut page, mut bytes, mut last) = (Listed::default(), 0, None);
    for (count, (head, stored)) in found.into_iter().enumerate() {
        if count == size || bytes > MOST_PAGE_BYTES {
            page.next_page_token = last;
            break;
        }
        last = Some(head.id.clone());
        // A task may have been swept meanwhile.
        if let Ok(task) = views::of(&daemon, head, filter.view).await {
            let printed = task
                .logs
                .iter()
                .flatten()
                .flat_map(|log| &log.logs)
                .flat_map(|log| [&log.stdout, &log.stderr]);
            bytes += stored * u64::from(task.executors.is_some())
                + printed.flatten().map(|text| text.len() as u64).sum::<u64>();
            page.tasks.push(task);
        }
    }
    Ok(Json(page))
}
