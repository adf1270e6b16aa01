//! An issuer's public keys: from a file, or fetched from the issuer and cached.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use intertie_protocol::{Hash, Label, Span, Time};
use jsonwebtoken::{Algorithm, DecodingKey};
use reqwest::Url;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FRESH_FOR: Span = Span::hours(6);
/// While the issuer cannot be reached.
const USABLE_FOR: Span = Span::days(2);
/// Tokens that name unknown keys must not make the site hammer the issuer.
const FETCH_GAP: Span = Span::minutes(1);
const LARGEST: usize = 1 << 20;

pub(crate) struct Issuer {
    pub(super) url: String,
    pub(super) vo: Label,
    pub(super) audience: Vec<String>,
    source: Source,
}

enum Source {
    File(Vec<Key>),
    Fetched(tokio::sync::Mutex<Cache>),
}

struct Key {
    id: Option<String>,
    algorithm: Algorithm,
    key: DecodingKey,
}

/// A JSON Web Key Set, as far as it matters here.
#[derive(Default, Serialize, Deserialize)]
struct KeySet {
    keys: Vec<Jwk>,
    #[serde(default)]
    fetched: Time,
}

#[derive(Serialize, Deserialize)]
struct Jwk {
    kid: Option<String>,
    n: Option<String>,
    e: Option<String>,
    crv: Option<String>,
    x: Option<String>,
    y: Option<String>,
}

#[derive(Default)]
struct Cache {
    set: Option<KeySet>,
    tried: Time,
    failure: String,
}

impl KeySet {
    /// SciTokens' tools pad their numbers, which the standard does not.
    fn keys(&self) -> Vec<Key> {
        fn bare(number: &Option<String>) -> Option<&str> {
            number.as_deref().map(|number| number.trim_end_matches('='))
        }
        let key = |jwk: &Jwk| {
            let (algorithm, key) = match jwk.crv.as_deref() {
                Some("P-256") => {
                    (Algorithm::ES256, DecodingKey::from_ec_components(bare(&jwk.x)?, bare(&jwk.y)?))
                }
                _ => (Algorithm::RS256, DecodingKey::from_rsa_components(bare(&jwk.n)?, bare(&jwk.e)?)),
            };
            Some(Key { id: jwk.kid.clone(), algorithm, key: key.ok()? })
        };
        self.keys.iter().filter_map(key).collect()
    }
}

fn read_file(path: &Path) -> Result<Vec<Key>> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let pem = |algorithm, key: jsonwebtoken::errors::Result<DecodingKey>| {
        key.ok().map(|key| Key { id: None, algorithm, key })
    };
    let text = text.trim_start_matches('\u{feff}');
    let keys = if text.contains("PUBLIC KEY-----") {
        let (rsa, ec) =
            (DecodingKey::from_rsa_pem(text.as_bytes()), DecodingKey::from_ec_pem(text.as_bytes()));
        [pem(Algorithm::RS256, rsa), pem(Algorithm::ES256, ec)].into_iter().flatten().collect()
    } else {
        serde_json::from_str::<KeySet>(text).unwrap_or_default().keys()
    };
    ensure!(
        !keys.is_empty(),
        "{} holds no RSA or P-256 public key, as a JSON Web Key Set or in PEM",
        path.display()
    );
    Ok(keys)
}

fn secure(url: &str) -> Result<Url> {
    let url = Url::parse(url).with_context(|| format!("{url:?} is no URL"))?;
    let local = url.scheme() == "http" && matches!(url.host_str(), Some("127.0.0.1" | "[::1]"));
    ensure!(url.scheme() == "https" || local, "keys are fetched only over https; give `keys` a file instead");
    Ok(url)
}

async fn get<T: DeserializeOwned>(client: &reqwest::Client, url: &str) -> Result<T> {
    let (mut response, mut body) = (client.get(secure(url)?).send().await?.error_for_status()?, Vec::new());
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        ensure!(body.len() <= LARGEST, "{url} gives more than 1M");
    }
    serde_json::from_slice(&body).with_context(|| format!("{url} gives something else"))
}

impl Issuer {
    /// A file's path is relative to `folder`.
    /// `keys` is the file of its keys. Without one they are fetched from the issuer.
    pub(crate) fn new(url: String, vo: Label, audience: Vec<String>, keys: Option<PathBuf>) -> Result<Self> {
        let source = match keys {
            Some(path) => Source::File(read_file(&path)?),
            None => secure(&url).map(|_| Source::Fetched(Default::default()))?,
        };
        Ok(Self { url, vo, audience, source })
    }

    /// Those that may have signed a token with this header.
    pub(super) async fn keys(
        &self,
        id: Option<&str>,
        algorithm: Algorithm,
        folder: &Path,
        now: Time,
    ) -> Result<Vec<DecodingKey>, String> {
        let pick = |keys: &[Key]| {
            let fits = |key: &&Key| {
                key.algorithm == algorithm && key.id.as_deref().zip(id).is_none_or(|(own, id)| own == id)
            };
            let keys: Vec<_> = keys.iter().filter(fits).map(|key| key.key.clone()).collect();
            Some(keys).filter(|keys| !keys.is_empty()).ok_or_else(|| {
                format!("its issuer has no {algorithm:?} key with the id {:?}", id.unwrap_or_default())
            })
        };
        let mut cache = match &self.source {
            Source::File(keys) => return pick(keys),
            Source::Fetched(cache) => cache.lock().await,
        };
        let path = folder.join(format!("{}.json", Hash::of(self.url.as_bytes())));
        let stored = || serde_json::from_slice(&std::fs::read(&path).ok()?).ok();
        let set = cache.set.get_or_insert_with(|| stored().unwrap_or_default());
        if (set.fetched + FRESH_FOR < now || pick(&set.keys()).is_err()) && cache.tried + FETCH_GAP < now {
            cache.tried = now;
            match self.fetch(now).await {
                Ok(set) => {
                    // The copy on disk only saves a fetch after a restart.
                    intertie_host::files::make_private(folder)
                        .and_then(|()| std::fs::write(&path, serde_json::to_vec(&set)?))
                        .ok();
                    cache.set = Some(set);
                }
                Err(error) => cache.failure = format!("{error:#}"),
            }
        }
        let set = cache.set.as_ref().filter(|set| set.fetched + USABLE_FOR > now);
        pick(&set.ok_or_else(|| format!("its issuer's keys cannot be fetched: {}", cache.failure))?.keys())
    }

    async fn fetch(&self, now: Time) -> Result<KeySet> {
        #[derive(Deserialize)]
        struct Discovery {
            jwks_uri: String,
        }
        let client = reqwest::Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .timeout(Duration::from_secs(10));
        let client = if self.url.starts_with("http:") { client.no_proxy() } else { client }.build()?;
        let found: Discovery =
            get(&client, &format!("{}/.well-known/openid-configuration", self.url.trim_end_matches('/')))
                .await?;
        ensure!(
            found.jwks_uri.starts_with("https:") || self.url.starts_with("http:"),
            "its keys are not served over https"
        );
        Ok(KeySet { fetched: now, ..get(&client, &found.jwks_uri).await? })
    }
}
