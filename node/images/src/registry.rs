//! Reading from a registry, with the credentials that `docker login` or `podman login` has stored.

use std::cell::{Cell, RefCell};
use std::io::Read;
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{ACCEPT, WWW_AUTHENTICATE};
use reqwest::{StatusCode, Url};
use serde::Deserialize;

use crate::documents::read_document;
use crate::reference::USUAL_REGISTRY;

const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

pub(crate) struct Registry {
    host: String,
    repository: String,
    base: Url,
    http: Client,
    proof: RefCell<Option<Proof>>,
    helper_failed: Cell<bool>,
}

/// What a request shows to the registry.
enum Proof {
    Token(String),
    Password(String, String),
}

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

impl Registry {
    /// Only a registry on this machine may do without TLS.
    pub(crate) fn new(host: String, repository: String) -> Result<Self> {
        let server = if host == USUAL_REGISTRY { "registry-1.docker.io" } else { &host };
        let mut base =
            Url::parse(&format!("https://{server}/v2/")).context("its registry's name is wrong")?;
        let builder = Client::builder().user_agent(concat!("intertie/", env!("CARGO_PKG_VERSION")));
        let http = if is_loopback(&base) { builder.no_proxy() } else { builder.https_only(true) }.build()?;
        if is_loopback(&base) && http.head(base.clone()).send().is_err() {
            base = Url::parse(&format!("http://{server}/v2/"))?;
        }
        Ok(Self { host, repository, base, http, proof: RefCell::default(), helper_failed: Cell::new(false) })
    }

    fn credential(&self) -> Option<DockerCredential> {
        let old_name = (self.host == USUAL_REGISTRY).then_some("https://index.docker.io/v1/");
        let names = [self.host.as_str()].into_iter().chain(old_name);
        let stores = [docker_credential::get_podman_credential, docker_credential::get_credential];
        // A public image needs no credential, so a broken helper is only named if the registry says no.
        for stored in names.flat_map(|name| stores.iter().map(move |store| store(name))) {
            match stored {
                Ok(credential) => return Some(credential),
                Err(CredentialRetrievalError::HelperCommunicationError) => self.helper_failed.set(true),
                Err(_) => {}
            }
        }
        None
    }

    fn send(&self, request: RequestBuilder) -> Result<Response> {
        request
            .send()
            .map_err(reqwest::Error::without_url)
            .with_context(|| format!("cannot reach {}", self.host))
    }

    /// Does what the registry's challenge asks for. It gives `None` if the user has nothing to show.
    fn answer(&self, challenge: &str) -> Result<Option<Proof>> {
        let challenges = http_auth::parse_challenges(challenge).unwrap_or_default();
        let Some(bearer) = challenges.iter().find(|one| one.scheme.eq_ignore_ascii_case("bearer")) else {
            let Some(DockerCredential::UsernamePassword(user, password)) = self.credential() else {
                return Ok(None);
            };
            return Ok(Some(Proof::Password(user, password)));
        };
        let value = |name: &str| {
            Some(bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?.1.to_unescaped())
        };
        let realm = Url::parse(&value("realm").unwrap_or_default())
            .context("the registry names no place to get a token")?;
        ensure!(
            realm.scheme() == "https" || is_loopback(&realm),
            "the registry wants a login at {realm}, which has no TLS"
        );
        let mut fields = vec![("scope", format!("repository:{}:pull", self.repository))];
        fields.extend(value("service").map(|service| ("service", service)));
        let answer = self.send(match self.credential() {
            None => self.http.get(realm).query(&fields),
            Some(DockerCredential::UsernamePassword(user, password)) => {
                self.http.get(realm).query(&fields).basic_auth(user, Some(password))
            }
            Some(DockerCredential::IdentityToken(token)) => {
                fields.extend([
                    ("grant_type", "refresh_token".into()),
                    ("refresh_token", token),
                    ("client_id", "intertie".into()),
                ]);
                self.http.post(realm).form(&fields)
            }
        })?;
        ensure!(!answer.status().is_server_error(), "the registry's login has answered {}", answer.status());
        let token = answer.status().is_success().then(|| read_document::<Token>(answer, None)).transpose()?;
        Ok(token.and_then(|(token, _)| token.token.or(token.access_token)).map(Proof::Token))
    }

    /// Asks for one of the repository's `manifests` or `blobs`. A redirect to another host gets no credential.
    pub(crate) fn get(&self, kind: &str, name: &str) -> Result<impl Read + use<>> {
        let url = Url::parse(&format!("{}{}/{kind}/{name}", self.base, self.repository))?;
        let ask = || {
            let request =
                self.http.get(url.clone()).header(ACCEPT, if kind == "blobs" { "*/*" } else { MANIFESTS });
            self.send(match &*self.proof.borrow() {
                None => request,
                Some(Proof::Token(token)) => request.bearer_auth(token),
                Some(Proof::Password(user, password)) => request.basic_auth(user, Some(password)),
            })
        };
        let mut answer = ask()?;
        // A token may also have expired during a long pull. Only the registry itself may ask for a login.
        if answer.status() == StatusCode::UNAUTHORIZED && answer.url().origin() == url.origin() {
            let challenge = answer.headers().get(WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
            self.proof.replace(self.answer(challenge.unwrap_or_default())?);
            answer = ask()?;
        }
        let Self { host, repository, .. } = self;
        match answer.status() {
            StatusCode::OK => Ok(answer),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN if self.helper_failed.get() => {
                bail!(
                    "{host} wants a login, and the credential helper that your Docker config names cannot be run"
                )
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                bail!(
                    "{host} has no {repository}, or does not let you read it; `docker login {host}` or `podman login {host}` stores your credentials"
                )
            }
            StatusCode::NOT_FOUND => bail!("{host} has no {name} in {repository}"),
            status => bail!("{host} has answered {status}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    /// Answers each request with the status line and the headers that `answer` gives for its head and the server's address.
    fn serve(answer: impl Fn(&str, &str) -> (String, &'static str) + Send + 'static) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let own = address.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut reader = BufReader::new(&stream);
                // The first try is a TLS handshake.
                if reader.fill_buf().is_ok_and(|start| start.starts_with(b"GET")) {
                    let lines = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                    let (head, body) = answer(&lines.collect::<Vec<_>>().join("\n"), &own);
                    let length = body.len();
                    write!(
                        stream,
                        "HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"
                    )
                    .ok();
                }
            }
        });
        address
    }

    #[test]
    fn a_token_is_fetched_for_the_repository_and_does_not_follow_a_redirect() {
        let store = serve(|head, _| {
            ("200 OK".into(), if head.contains("authorization") { "leaked" } else { "layer" })
        });
        let address = serve(move |head, own| match head {
            _ if head.starts_with("GET /token?scope=repository%3Aa%2Fb%3Apull&service=s ") => {
                ("200 OK".into(), r#"{"token": "t"}"#)
            }
            _ if head.starts_with("GET /token") => ("503 Busy".into(), ""),
            _ if head.contains("authorization: Bearer t") => {
                (format!("307 Moved\r\nlocation: http://{store}/x"), "")
            }
            _ => {
                (format!("401 No\r\nwww-authenticate: Bearer realm=\"http://{own}/token\",service=\"s\""), "")
            }
        });
        let get = |repository: &str| Registry::new(address.clone(), repository.into())?.get("blobs", "x");
        assert_eq!(std::io::read_to_string(get("a/b").unwrap()).unwrap(), "layer");
        assert!(get("c").err().unwrap().to_string().contains("503"));
    }
}
