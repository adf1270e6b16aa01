//! Site tokens: random secrets that stand for a Unix user. They are kept beside the store, so that a restore does
//! not bring back one that was revoked.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result};
use intertie_host::files::replace;
use intertie_host::random;
use intertie_protocol::{Hash, Span, Time};
use serde::{Deserialize, Serialize};

use crate::folder::Folder;

pub(crate) const PREFIX: &str = "intertie-token-";
const MOST_OF_USER: usize = 64;
/// For one user. Each is a line in the audit log.
const MOST_IN_HOUR: usize = 256;

/// The fields are the format of `tokens.json`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SiteToken {
    /// The hash of the secret.
    #[serde(with = "as_hex")]
    pub(crate) id: Hash,
    pub(crate) name: Option<String>,
    pub(crate) user: String,
    pub(crate) uid: u32,
    pub(crate) metrics_only: bool,
    /// The folder whose files its tasks may use. One that is not `/` comes with a mandate, which is what counts.
    #[serde(default)]
    pub(crate) files: Option<String>,
    #[serde(default)]
    pub(crate) mandate: Option<Hash>,
    pub(crate) created: Time,
    pub(crate) expires: Time,
}

mod as_hex {
    use super::Hash;

    pub(super) fn serialize<S: serde::Serializer>(id: &Hash, to: S) -> Result<S::Ok, S::Error> {
        hex::serialize(id.0, to)
    }

    pub(super) fn deserialize<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Hash, D::Error> {
        hex::deserialize(from).map(Hash)
    }
}

impl SiteToken {
    /// With its id.
    pub(crate) fn secret() -> (String, Hash) {
        let secret = format!("{PREFIX}{}", hex::encode(random::<24>()));
        let id = Hash::of(secret.as_bytes());
        (secret, id)
    }
}

pub(crate) struct SiteTokens {
    path: PathBuf,
    all: Mutex<BTreeMap<Hash, SiteToken>>,
    /// For whom, and when, those of the last hour were made.
    made: Mutex<Vec<(u32, Time)>>,
}

impl SiteTokens {
    pub(crate) fn open(folder: &Folder) -> Result<Self> {
        let path = folder.tokens();
        let read = || anyhow::Ok(serde_json::from_slice::<Vec<SiteToken>>(&std::fs::read(&path)?)?);
        let all = path.exists().then(read).transpose();
        let all =
            all.with_context(|| format!("cannot read {}; deleting it revokes all tokens", path.display()))?;
        Ok(Self {
            path,
            made: Mutex::default(),
            all: Mutex::new(all.into_iter().flatten().map(|token| (token.id, token)).collect()),
        })
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<Hash, SiteToken>> {
        self.all.lock().expect("a panic ends the process")
    }

    /// An error is the cause, in words that follow "the token is refused: ".
    pub(crate) fn find(&self, secret: &str, now: Time) -> Result<SiteToken, String> {
        match self.lock().get(&Hash::of(secret.as_bytes())) {
            Some(token) if token.expires > now => Ok(token.clone()),
            Some(token) => Err(format!("it expired at {:.0}; make a new one", token.expires)),
            None => Err("it is not this site's, or has been revoked or has expired".into()),
        }
    }

    /// Those in force, oldest first.
    pub(crate) fn all(&self, now: Time) -> Vec<SiteToken> {
        let mut all: Vec<_> = self.lock().values().filter(|token| token.expires > now).cloned().collect();
        all.sort_by_key(|token| token.created);
        all
    }

    /// The inner error is the limit that its user has reached, in words that follow their name.
    pub(crate) fn add(&self, token: SiteToken) -> io::Result<Result<(), String>> {
        let mut made = self.made.lock().expect("a panic ends the process");
        made.retain(|(_, time)| *time + Span::hours(1) > token.created);
        if made.iter().filter(|(uid, _)| *uid == token.uid).count() >= MOST_IN_HOUR {
            return Ok(Err(format!(
                "has had {MOST_IN_HOUR} tokens made within an hour, the most allowed; wait"
            )));
        }
        if self.all(token.created).iter().filter(|other| other.uid == token.uid).count() >= MOST_OF_USER {
            return Ok(Err(format!("has {MOST_OF_USER} tokens, the most allowed; revoke one")));
        }
        made.push((token.uid, token.created));
        self.change(|all| {
            all.retain(|_, other| other.expires > token.created);
            all.insert(token.id, token);
        })
        .map(Ok)
    }

    pub(crate) fn remove(&self, id: Hash) -> io::Result<()> {
        self.change(|all| drop(all.remove(&id)))
    }

    fn change(&self, change: impl FnOnce(&mut BTreeMap<Hash, SiteToken>)) -> io::Result<()> {
        let mut kept = self.lock();
        let mut all = kept.clone();
        change(&mut all);
        replace(&self.path, &serde_json::to_vec_pretty(&all.values().collect::<Vec<_>>())?)?;
        *kept = all;
        Ok(())
    }
}
