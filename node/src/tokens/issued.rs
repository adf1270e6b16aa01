//! Site tokens: random secrets that stand for a Unix user. They are kept beside the store, so that a restore does
//! not bring back one that was revoked.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result};
use intertie_protocol::{Hash, Time};
use serde::{Deserialize, Serialize};

use crate::folder::{Folder, random, replace};

pub(crate) const PREFIX: &str = "intertie-token-";
pub(crate) const MOST_OF_USER: usize = 64;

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
}

impl SiteTokens {
    pub(crate) fn open(folder: &Folder) -> Result<Self> {
        let path = folder.tokens();
        let read = || anyhow::Ok(serde_json::from_slice::<Vec<SiteToken>>(&std::fs::read(&path)?)?);
        let all = path.exists().then(read).transpose();
        let all =
            all.with_context(|| format!("cannot read {}; deleting it revokes all tokens", path.display()))?;
        Ok(Self { path, all: Mutex::new(all.into_iter().flatten().map(|token| (token.id, token)).collect()) })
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

    /// `false` if its user has too many.
    pub(crate) fn add(&self, token: SiteToken) -> io::Result<bool> {
        self.change(|all| {
            all.retain(|_, other| other.expires > token.created);
            let has_room = all.values().filter(|other| other.uid == token.uid).count() < MOST_OF_USER;
            all.extend(has_room.then_some((token.id, token)));
            has_room
        })
    }

    pub(crate) fn remove(&self, id: Hash) -> io::Result<()> {
        self.change(|all| drop(all.remove(&id)))
    }

    fn change<T>(&self, change: impl FnOnce(&mut BTreeMap<Hash, SiteToken>) -> T) -> io::Result<T> {
        let mut kept = self.lock();
        let mut all = kept.clone();
        let result = change(&mut all);
        replace(&self.path, &serde_json::to_vec_pretty(&all.values().collect::<Vec<_>>())?)?;
        *kept = all;
        Ok(result)
    }
}
