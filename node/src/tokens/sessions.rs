//! The dashboard's sign-in links and sessions. Both are only in memory.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard};

use intertie_host::clock::now;
use intertie_host::random;
use intertie_protocol::{Hash, Time};

/// What a caller has shown. It is judged anew for each request, so a role that is taken away is gone at once.
#[derive(Clone)]
pub(crate) enum Proof {
    Unix(u32),
    SiteToken(String),
    IssuersToken(String),
    Session(String),
}

/// This counts links and sessions together. A user's further ones replace those that end first.
const MOST_OF_USER: usize = 32;

const MOST: usize = 16_384;

pub(crate) struct Session {
    pub(crate) opener: Proof,
    pub(crate) user: String,
    pub(crate) expires: Time,
}

#[derive(Default)]
pub(crate) struct Sessions {
    /// The key is the hash of the secret. Only a session's secret begins with the prefix.
    all: Mutex<BTreeMap<Hash, Session>>,
    pub(crate) loopback: tokio::sync::OnceCell<SocketAddr>,
}

impl Sessions {
    fn all(&self) -> MutexGuard<'_, BTreeMap<Hash, Session>> {
        self.all.lock().expect("a panic ends the process")
    }

    /// Returns the secret that stands for the new link or session.
    pub(crate) fn open(&self, prefix: &str, session: Session) -> Result<String, Full> {
        let (mut all, secret, now) = (self.all(), format!("{prefix}{}", hex::encode(random::<24>())), now());
        all.retain(|_, other| other.expires > now);
        let own = all.iter().filter(|(_, other)| other.user == session.user);
        let own: Vec<_> = own.map(|(key, other)| (other.expires, *key)).collect();
        own.iter().min().filter(|_| own.len() >= MOST_OF_USER).map(|(_, key)| all.remove(key));
        if all.len() >= MOST {
            return Err(Full);
        }
        all.insert(Hash::of(secret.as_bytes()), session);
        Ok(secret)
    }

    pub(crate) fn take(&self, secret: &str) -> Option<Session> {
        self.all().remove(&Hash::of(secret.as_bytes())).filter(|session| session.expires > now())
    }

    pub(crate) fn opener(&self, secret: &str) -> Option<Proof> {
        let all = self.all();
        Some(all.get(&Hash::of(secret.as_bytes())).filter(|session| session.expires > now())?.opener.clone())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the dashboard has {MOST} sessions, the most that it allows")]
pub(crate) struct Full;
