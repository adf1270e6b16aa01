//! Calls to a daemon's API. The `intertie` command would wait for a daemon that is dead or paused, and it costs a
//! process for each call.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use intertie_host::files::SocketPath;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, ClientBuilder, Method, StatusCode};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::member::Member;

/// How long a single call waits for a daemon that says nothing.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Keeps its connections for further calls. It runs on its caller's thread, so a benchmark's own side costs little.
pub(crate) struct Session {
    http: Client,
    runtime: Runtime,
    name: String,
    _socket: SocketPath,
}

impl Session {
    /// Its calls wait for as long as the daemon takes.
    pub(crate) fn open(member: &Member) -> Result<Self> {
        Self::with(member, Client::builder())
    }

    fn with(member: &Member, builder: ClientBuilder) -> Result<Self> {
        let socket = member.socket()?;
        let http =
            builder.unix_socket(socket.path.clone()).no_proxy().tls_built_in_root_certs(false).build()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { http, runtime, name: member.name.clone(), _socket: socket })
    }

    async fn send(&self, method: Method, route: &str, body: Vec<u8>) -> Result<(StatusCode, String)> {
        let request = self.http.request(method, format!("http://localhost/v1/{route}"));
        let sent = request.header(CONTENT_TYPE, "application/json").body(body).send().await;
        let answer = sent.with_context(|| format!("the daemon of {} gave no answer", self.name))?;
        Ok((answer.status(), answer.text().await?))
    }

    async fn ask(&self, route: &str, body: &Value) -> Result<Value> {
        let (status, answer) = self.send(Method::POST, route, serde_json::to_vec(body)?).await?;
        ensure!(status == StatusCode::OK, "a daemon refused: {answer}");
        Ok(serde_json::from_str(&answer)?)
    }

    /// A refusal is an error.
    pub(crate) fn post(&self, route: &str, body: &Value) -> Result<Value> {
        self.runtime.block_on(self.ask(route, body))
    }

    /// Posts all the bodies, up to `in_flight` of them at a time, and gives each answer to `check`.
    pub(crate) fn post_all(
        &self,
        route: &str,
        bodies: impl Iterator<Item = Value>,
        in_flight: usize,
        check: impl Fn(Value) -> Result<()>,
    ) -> Result<()> {
        let calls = futures::stream::iter(bodies).map(async |body| check(self.ask(route, &body).await?));
        self.runtime.block_on(calls.buffer_unordered(in_flight).try_collect())
    }
}

/// Makes one call on a new connection, and returns the status and the body. Without an answer it returns `None`, and the
/// request may then have taken effect or not.
pub(crate) fn call(member: &Member, method: &str, route: &str, body: &[u8]) -> Option<(u16, String)> {
    let session = Session::with(member, Client::builder().read_timeout(TIMEOUT)).ok()?;
    let (status, answer) =
        session.runtime.block_on(session.send(method.parse().ok()?, route, body.into())).ok()?;
    Some((status.as_u16(), answer))
}

pub(crate) fn json(member: &Member, method: &str, route: &str, body: &[u8]) -> Option<Value> {
    serde_json::from_str(&call(member, method, route, body)?.1).ok()
}

/// Returns the items of all pages.
pub(crate) fn list(member: &Member, route: &str) -> Option<Vec<Value>> {
    let (mut items, mut after) = (Vec::new(), Some(String::new()));
    while let Some(cursor) = after {
        let mut page = json(member, "GET", &format!("{route}?after={cursor}"), &[])?;
        items.append(page["items"].as_array_mut()?);
        after = page["next"].as_str().map(str::to_owned);
    }
    Some(items)
}

/// Makes a tar archive of one file.
pub(crate) fn archive(name: &str, content: &str) -> Option<Vec<u8>> {
    let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(content.len() as u64);
    header.set_mode(0o644);
    tar.append_data(&mut header, name, content.as_bytes()).ok()?;
    tar.into_inner().ok()
}
