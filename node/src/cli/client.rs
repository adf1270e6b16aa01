//! Calls to the daemon.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use intertie_api_types::site::{ErrorBody, Page};
use intertie_host::files::SocketPath;
use reqwest::blocking::{Body, ClientBuilder, RequestBuilder, Response};
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Method, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::remote::Remote;
use crate::config::SiteUrl;
use crate::folder::Folder;
use crate::screen::tell;

/// How long a command that waits for a job bears with a daemon that has gone.
const RESTART_WITHIN: Duration = Duration::from_secs(300);

/// After so long without an answer the daemon is asked for a sign of life, and it has so long to give one.
const ASK_AFTER: Duration = Duration::from_secs(3);
const ANSWERS_WITHIN: Duration = Duration::from_secs(7);

pub(super) struct Client {
    /// The process ends sooner than its thread would.
    http: std::mem::ManuallyDrop<reqwest::blocking::Client>,
    token: Option<HeaderValue>,
    /// On this machine, even if the site is not.
    pub(super) folder: Folder,
    way: Way,
}

enum Way {
    Socket { _open: SocketPath },
    Tcp(SiteUrl),
}

/// The daemon is not there, or went away in mid-call.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Unreachable(String);

#[derive(Debug, thiserror::Error)]
#[error(
    "the site's daemon is there, and does not answer; if it has been stopped, as by Ctrl-Z or SIGSTOP, send it SIGCONT, \
     and otherwise kill it and start it again. It may still carry out this call."
)]
pub(super) struct Silent;

/// The beginning of an id, as a user types it.
#[derive(Clone)]
pub(super) struct Id(pub(super) String);

impl std::str::FromStr for Id {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = Some(text.trim())
            .filter(|text| !text.is_empty() && text.chars().all(|one| one.is_alphanumeric() || one == '_'));
        digits.map(|digits| Self(digits.into())).ok_or(
            "an id is hexadecimal digits, as the listings show them; one task of an array is NUMBER_INDEX",
        )
    }
}

impl Client {
    pub(super) fn new(folder: Folder, token: Option<String>) -> Result<Self> {
        folder.require_site()?;
        let socket = folder.socket()?;
        let http =
            ClientBuilder::new().unix_socket(socket.path.clone()).no_proxy().tls_built_in_root_certs(false);
        Self::with(http, token, folder, Way::Socket { _open: socket })
    }

    pub(super) fn remote(url: SiteUrl, remote: &Remote, folder: Folder) -> Result<Self> {
        Self::with(remote.configure(ClientBuilder::new())?, Some(remote.token()?), folder, Way::Tcp(url))
    }

    fn with(http: ClientBuilder, token: Option<String>, folder: Folder, way: Way) -> Result<Self> {
        let http = http.redirect(reqwest::redirect::Policy::none()).timeout(None).build()?;
        let header = token.map(|token| HeaderValue::try_from(format!("Bearer {token}")));
        let token = header.transpose().context(
            "your bearer token is not one line of text; mend the variable or the file that holds it",
        )?;
        Ok(Self { http: std::mem::ManuallyDrop::new(http), token, folder, way })
    }

    pub(super) fn url(&self) -> Option<&SiteUrl> {
        if let Way::Tcp(url) = &self.way { Some(url) } else { None }
    }

    /// Whether the site's files can be used in place of its daemon.
    pub(super) fn is_down_here(&self, error: &anyhow::Error) -> bool {
        self.url().is_none() && error.is::<Unreachable>()
    }

    pub(super) fn has_token(&self) -> bool {
        self.token.is_some()
    }

    /// Each segment is escaped, so an id that a user typed stays one segment.
    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let local = || Url::parse("http://localhost").expect("it is a URL");
        let mut url = self.url().map_or_else(local, |url| url.0.clone());
        url.path_segments_mut().expect("it has a path").clear().push("v1").extend(path);
        self.http
            .request(method, url)
            .headers(self.token.clone().map(|token| (AUTHORIZATION, token)).into_iter().collect())
    }

    pub(super) fn unreachable(&self, error: &(dyn std::error::Error + 'static)) -> anyhow::Error {
        let causes = std::iter::successors(Some(error), |error| error.source());
        let cause = causes.clone().last().map(ToString::to_string).unwrap_or_default();
        let kind = causes
            .filter_map(|cause| cause.downcast_ref::<std::io::Error>())
            .map(std::io::Error::kind)
            .last();
        let folder = self.folder.path().display();
        anyhow::Error::new(Unreachable(match kind {
            _ if let Some(url) = self.url() => match cause.contains("certificate") {
                true => format!(
                    "{url} is not trusted: {cause}; pass its api.pem with --ca-file, and use a name that is in it"
                ),
                false => {
                    format!("cannot reach {url}: {cause}; its daemon must run, with `listen` under [api]")
                }
            },
            Some(std::io::ErrorKind::PermissionDenied) => {
                format!("you may not enter {folder}; its admin can let others through with `chmod o+x`")
            }
            _ => format!(
                "the daemon of the site in {folder} is not running; start it with `{}`",
                self.folder.start_command()
            ),
        }))
    }

    /// Many calls may rightly take long, so none has a time limit. While one waits, the daemon is asked for a route that
    /// it lacks, which it answers at once unless it is stopped or stuck.
    fn exchange(&self, request: RequestBuilder) -> Result<reqwest::Result<Response>> {
        let (sender, answer) = mpsc::channel();
        std::thread::Builder::new().spawn(move || drop(sender.send(request.send())))?;
        loop {
            if let Ok(answer) = answer.recv_timeout(ASK_AFTER) {
                return Ok(answer);
            }
            let probe = self.request(Method::HEAD, &[]).timeout(ANSWERS_WITHIN).send();
            if probe.is_err_and(|error| error.is_timeout()) {
                return Ok(answer.try_recv().map_err(|_| Silent)?);
            }
        }
    }

    fn send(&self, request: RequestBuilder) -> Result<Response> {
        self.checked(self.exchange(request)?.map_err(|error| self.unreachable(&error))?)
    }

    fn checked(&self, response: Response) -> Result<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = response.bytes().map_err(|error| self.unreachable(&error))?;
        let body = serde_json::from_slice::<ErrorBody>(&body).ok();
        let mut problem =
            body.with_context(|| format!("the answer is {status}, and is not an Intertie site's"))?.error;
        if problem.code == "token" && self.url().is_none() {
            problem.message += "\nhint: --no-token makes the call as your Unix user";
        }
        Err(problem.into())
    }

    fn decode<T: DeserializeOwned>(&self, response: Response) -> Result<T> {
        Ok(serde_json::from_slice(&response.bytes().map_err(|error| self.unreachable(&error))?)?)
    }

    pub(super) fn open(&self, path: &[&str], query: &[(&str, String)]) -> Result<Response> {
        self.send(self.request(Method::GET, path).query(query))
    }

    pub(super) fn get<T: DeserializeOwned>(&self, path: &[&str], query: &[(&str, String)]) -> Result<T> {
        self.decode(self.open(path, query)?)
    }

    pub(super) fn post<T: DeserializeOwned>(&self, path: &[&str], body: &impl Serialize) -> Result<T> {
        self.decode(self.send(self.request(Method::POST, path).json(body))?)
    }

    pub(super) fn upload<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, String)],
        body: Body,
    ) -> Result<T> {
        self.decode(self.send(self.request(Method::POST, path).query(query).body(body))?)
    }

    /// If the daemon goes away in mid-call, the job may exist; the request's key makes it safe to ask again.
    pub(super) fn submit<T: DeserializeOwned>(&self, route: &str, jobs: &impl Serialize) -> Result<T> {
        let request = || self.request(Method::POST, &[route]).json(jobs);
        match self.exchange(request())? {
            Err(error) if error.is_connect() => Err(self.unreachable(&error)),
            Ok(response) => self.decode(self.checked(response)?),
            Err(_) => patiently(true, || self.decode(self.send(request())?)),
        }
    }

    pub(super) fn list<T: DeserializeOwned>(&self, route: &str) -> Result<Vec<T>> {
        self.items(&[route], &[]).collect()
    }

    /// Reads each page only when it is needed.
    pub(super) fn items<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, String)],
    ) -> impl Iterator<Item = Result<T>> {
        self.pages(path, query).flat_map(|page| match page {
            Ok(page) => page.items.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        })
    }

    pub(super) fn pages<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, String)],
    ) -> impl Iterator<Item = Result<Page<T>>> {
        let mut after = Some(String::new());
        std::iter::from_fn(move || {
            let page = self.get::<Page<T>>(path, &[&[("after", after.take()?)], query].concat());
            Some(page.inspect(|page| after = page.next.clone()))
        })
    }
}

/// Repeats a call across a restart of the daemon, which does not disturb the job.
pub(super) fn patiently<T>(announce: bool, mut call: impl FnMut() -> Result<T>) -> Result<T> {
    let mut gone_since = None;
    loop {
        match call() {
            Err(error)
                if (error.is::<Unreachable>() || error.is::<Silent>())
                    && gone_since.is_none_or(|since: Instant| since.elapsed() < RESTART_WITHIN) =>
            {
                if announce && gone_since.is_none() {
                    tell("the daemon has gone; waiting up to 5 minutes for it to come back");
                }
                gone_since.get_or_insert_with(Instant::now);
                std::thread::sleep(Duration::from_millis(200));
            }
            result => return result,
        }
    }
}
