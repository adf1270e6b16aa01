//! Reads from and writes to the places that `[[storage]]` allows. Only the daemon does this, so no credential leaves it.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::blocking::{Body, Client, RequestBuilder, Response};
use reqwest::redirect::Policy;
use rusty_s3::{Bucket, S3Action, UrlStyle};

use serde::Deserialize;

use crate::config::StorageConfig;
use crate::location::Remote;

/// How long a signed request is good for, and how long a server may be silent.
const SIGNED_FOR: Duration = Duration::from_secs(900);
const PATIENCE: Duration = Duration::from_secs(60);
/// An upload is given up if it is slower than so many bytes a second.
const SLOWEST_UPLOAD: u64 = 100_000;
const PAUSES: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(15)];
const MOST_REDIRECTS: usize = 5;
/// A file whose server does not say its size is held in memory.
const LARGEST_UNSIZED: u64 = 64 << 20;
const MOST_LISTED: usize = 100_000;
/// S3 takes no more in one request.
const LARGEST_UPLOAD: u64 = 5 << 30;

/// The places that one user may use.
#[derive(Clone)]
pub(crate) struct Allowed(Arc<[StorageConfig]>);

pub(crate) struct Storage {
    allowed: Allowed,
    http: Client,
}

/// One page of the answer to S3's `ListObjectsV2`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listing {
    #[serde(default)]
    contents: Vec<Object>,
    is_truncated: bool,
    next_continuation_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Object {
    key: String,
}

impl Allowed {
    pub(crate) fn for_user(all: &[StorageConfig], user: &str) -> Self {
        Self(all.iter().filter(|place| place.is_for(user)).cloned().collect())
    }

    pub(crate) fn urls(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|place| place.url.get_ref().0.to_string())
    }

    /// The first place that allows it.
    pub(crate) fn place_of(&self, remote: &Remote, is_written: bool) -> Result<&StorageConfig> {
        ensure!(
            !is_written || matches!(remote, Remote::Bucket { .. }),
            "https:// is not supported for an output; use a path or s3://"
        );
        let allows =
            |place: &&StorageConfig| remote.is_within(&place.url.get_ref().0) && (place.write || !is_written);
        let deed = if is_written { "write" } else { "read" };
        self.0.iter().find(allows).with_context(|| {
            format!("the site does not let you {deed} there; its admin can allow that with [[storage]]")
        })
    }

    pub(crate) fn connect(self) -> Result<Storage> {
        let allowed = self.clone();
        let redirects = Policy::custom(move |next| {
            let is_allowed =
                next.url().as_str().parse().is_ok_and(|remote| allowed.place_of(&remote, false).is_ok());
            match is_allowed && next.previous().len() <= MOST_REDIRECTS {
                true => next.follow(),
                false => next.error("it redirects too often, or to a place that [[storage]] does not allow"),
            }
        });
        Ok(Storage {
            allowed: self,
            http: Client::builder().redirect(redirects).referer(false).timeout(PATIENCE).build()?,
        })
    }
}

fn bucket(place: &StorageConfig, name: &str) -> Result<Bucket> {
    let endpoint = place.endpoint.as_ref().context("the place has no endpoint")?.get_ref().0.0.clone();
    Ok(Bucket::new(
        endpoint,
        UrlStyle::Path,
        name.to_owned(),
        place.region.clone().unwrap_or("us-east-1".into()),
    )?)
}

/// A server that is busy or briefly away is asked again. A signed URL is a credential, so no error may show it.
fn send(request: impl Fn() -> io::Result<RequestBuilder>) -> Result<Response> {
    let mut pauses = PAUSES.into_iter();
    loop {
        let answer = request()?.send().map_err(reqwest::Error::without_url);
        let may_pass = answer.as_ref().map_or_else(
            |error| !error.is_redirect() && !error.is_timeout(),
            |answer| answer.status().is_server_error(),
        );
        match pauses.next().filter(|_| may_pass) {
            Some(pause) => std::thread::sleep(pause),
            None => {
                let answer = answer?;
                ensure!(answer.status().is_success(), "the server has answered {}", answer.status());
                return Ok(answer);
            }
        }
    }
}

impl Storage {
    /// Gives a file's size and content.
    pub(crate) fn read(&self, remote: &Remote) -> Result<(u64, Box<dyn Read>)> {
        let place = self.allowed.place_of(remote, false)?;
        let url = match remote {
            Remote::Web(url) => url.clone(),
            Remote::Bucket { key, .. } if key.is_empty() => {
                bail!("it is a whole bucket; give the input the type DIRECTORY")
            }
            Remote::Bucket { bucket: name, key } => {
                bucket(place, name)?.get_object(place.credentials.as_ref(), key).sign(SIGNED_FOR)
            }
        };
        let answer = send(|| Ok(self.http.get(url.clone())))?;
        if let Some(size) = answer.content_length() {
            return Ok((size, Box::new(answer)));
        }
        let mut bytes = Vec::new();
        answer.take(LARGEST_UNSIZED + 1).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= LARGEST_UNSIZED,
            "it has more than 64M, and its server does not say how much"
        );
        Ok((bytes.len() as u64, Box::new(io::Cursor::new(bytes))))
    }

    /// The objects beneath a folder, each with its name within that folder.
    pub(crate) fn list(&self, remote: &Remote) -> Result<Vec<(String, Remote)>> {
        let Remote::Bucket { bucket: name, key } = remote else {
            bail!("https:// is not supported for a DIRECTORY")
        };
        let place = self.allowed.place_of(remote, false)?;
        let prefix = if key.is_empty() { String::new() } else { format!("{}/", key.trim_end_matches('/')) };
        let (bucket, mut all, mut next) = (bucket(place, name)?, Vec::new(), None);
        for _ in 0..MOST_LISTED / 100 {
            let mut listing = bucket.get_object(place.credentials.as_ref(), "");
            let fields = [("list-type", "2".into()), ("prefix", prefix.clone())];
            for (name, value) in
                fields.into_iter().chain(next.map(|token: String| ("continuation-token", token)))
            {
                listing.query_mut().insert(name, value);
            }
            let text =
                io::read_to_string(send(|| Ok(self.http.get(listing.sign(SIGNED_FOR))))?.take(16 << 20))?;
            let page: Listing =
                quick_xml::de::from_str(&text).context("the server's listing cannot be read")?;
            for key in page.contents.into_iter().map(|object| object.key).filter(|key| !key.ends_with('/')) {
                let within =
                    key.strip_prefix(&prefix).context("the server has listed another folder")?.to_owned();
                all.push((within, format!("s3://{name}/{key}").parse().map_err(anyhow::Error::msg)?));
            }
            next = page.next_continuation_token.filter(|_| page.is_truncated);
            ensure!(next.is_some() || !page.is_truncated, "the server has listed only a part of it");
            if next.is_none() || all.len() > MOST_LISTED {
                break;
            }
        }
        ensure!(next.is_none() && all.len() <= MOST_LISTED, "it has more than {MOST_LISTED} objects");
        ensure!(!all.is_empty(), "there is no object beneath it");
        Ok(all)
    }

    pub(crate) fn write(&self, remote: &Remote, open: impl Fn() -> io::Result<io::Take<File>>) -> Result<()> {
        let (place, size) = (self.allowed.place_of(remote, true)?, open()?.limit());
        let Remote::Bucket { bucket: name, key } = remote else { bail!("it is no s3:// URL") };
        ensure!(!key.is_empty() && !key.ends_with('/'), "it names a folder, and the output is a file");
        ensure!(size <= LARGEST_UPLOAD, "a file of more than 5G cannot be written to s3://");
        let url = bucket(place, name)?.put_object(place.credentials.as_ref(), key).sign(SIGNED_FOR);
        let patience = PATIENCE + Duration::from_secs(size / SLOWEST_UPLOAD);
        send(|| Ok(self.http.put(url.clone()).timeout(patience).body(Body::sized(open()?, size)))).map(drop)
    }
}
