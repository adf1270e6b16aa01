//! Bearer tokens of the WLCG and SciTokens profiles. A token is checked at its user's home, and goes no further.

pub(crate) mod issued;
mod keys;
pub(crate) mod sessions;

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use intertie_protocol::{Label, Span, Time};
use jsonwebtoken::Algorithm;
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub(crate) use self::keys::Issuer;

const LARGEST: usize = 16 << 10;
const ANY_AUDIENCE: [&str; 2] = ["https://wlcg.cern.ch/jwt/v1/any", "ANY"];
/// Allowed on `nbf`, and not on `exp`.
const SKEW: Span = Span::seconds(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Right {
    Create,
    Read,
    Cancel,
}

/// What a sound token says.
#[derive(Clone, Debug, serde::Serialize, Deserialize)]
pub(crate) struct Bearer {
    pub(crate) user: String,
    pub(crate) vo: Label,
    /// `None` if groups decide.
    scopes: Option<Vec<String>>,
    /// The first is the default. With scopes there are none, and jobs go to the VO's top group.
    pub(crate) groups: Vec<String>,
}

impl Bearer {
    pub(crate) fn check(&self, right: Right) -> Result<(), String> {
        let (scope, condor) = match right {
            Right::Create => ("compute.create", "condor:/WRITE"),
            Right::Read => ("compute.read", "condor:/READ"),
            Right::Cancel => ("compute.cancel", "condor:/WRITE"),
        };
        let lacking =
            self.scopes.as_ref().filter(|scopes| !scopes.iter().any(|own| own == scope || own == condor));
        lacking
            .map_or(Ok(()), |scopes| Err(format!("it lacks the scope {scope}; it has {}", scopes.join(" "))))
    }
}

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    crit: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
struct Claims {
    iss: Option<String>,
    sub: Option<String>,
    aud: Option<Audience>,
    exp: Option<f64>,
    nbf: Option<f64>,
    #[serde(default)]
    scope: String,
    #[serde(rename = "wlcg.ver")]
    wlcg_version: Option<String>,
    #[serde(rename = "ver")]
    scitokens_version: Option<String>,
    #[serde(default, rename = "wlcg.groups")]
    groups: Vec<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Audience {
    One(String),
    Several(Vec<String>),
}

fn part<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(text).ok()?).ok()
}

/// An error is the cause, in words that follow "the token is refused: ". Fetched keys are cached in `folder`.
pub(crate) async fn verify(
    token: &str,
    issuers: &[Issuer],
    folder: &Path,
    now: Time,
) -> Result<Bearer, String> {
    if token.len() > LARGEST {
        return Err("it is larger than 16K".into());
    }
    let read = || {
        let (signed, signature) = token.rsplit_once('.')?;
        let (header, claims) = signed.split_once('.')?;
        Some((
            part::<Header>(header).filter(|header| header.crit.is_none())?,
            part::<Claims>(claims)?,
            signed,
            signature,
        ))
    };
    let (header, claims, signed, signature) = read().ok_or("it is no JSON Web Token of a known form")?;
    let algorithm = match header.alg.as_str() {
        "RS256" => Algorithm::RS256,
        "ES256" => Algorithm::ES256,
        other => return Err(format!("its algorithm is {other:?}, and only RS256 and ES256 are accepted")),
    };
    let named = claims.iss.as_deref().unwrap_or_default();
    let issuer = issuers.iter().find(|issuer| issuer.url == named);
    let issuer = issuer.ok_or_else(|| format!("its issuer {named:?} is not one that this site trusts"))?;
    let keys = issuer.keys(header.kid.as_deref(), algorithm, folder, now).await?;
    if !keys.iter().any(|key| {
        jsonwebtoken::crypto::verify(signature, signed.as_bytes(), key, algorithm).unwrap_or(false)
    }) {
        return Err("its signature is not its issuer's".into());
    }
    claims.check_time(now)?;
    claims.check_profile(&issuer.audience)?;

    let user = claims
        .sub
        .as_ref()
        .filter(|subject| !subject.is_empty())
        .map(|subject| format!("{}#{subject}", issuer.url))
        .filter(|user| user.len() <= 255);
    let user = user.ok_or("it has no `sub`, or issuer and subject are longer than 254 bytes")?;
    let capability = |scope: &&str| {
        ["compute.", "storage.", "read:", "write:", "condor:"].iter().any(|kind| scope.starts_with(kind))
    };
    let scopes: Vec<_> = claims.scope.split(' ').filter(capability).map(str::to_owned).collect();
    match (scopes.is_empty(), claims.groups.is_empty()) {
        (false, _) => Ok(Bearer { user, vo: issuer.vo.clone(), scopes: Some(scopes), groups: vec![] }),
        (true, false) => Ok(Bearer { user, vo: issuer.vo.clone(), scopes: None, groups: claims.groups }),
        (true, true) => Err("it has neither a compute scope nor wlcg.groups".into()),
    }
}

impl Claims {
    fn check_time(&self, now: Time) -> Result<(), String> {
        let time = |seconds: f64| Time((seconds * 1000.0) as u64);
        let expires = self.exp.map(time).ok_or("it has no expiry")?;
        if expires <= now {
            return Err(format!(
                "it expired at {expires:.0}, and this site's clock says {now:.0}; get a new one"
            ));
        }
        match self.nbf.map(time).filter(|begins| *begins > now + SKEW) {
            Some(begins) => Err(format!(
                "it is not valid before {begins:.0}, which is {} ahead of this site's clock; the skew allowed is {SKEW}",
                begins - now
            )),
            None => Ok(()),
        }
    }

    fn check_profile(&self, own: &[String]) -> Result<(), String> {
        if let Some(version) =
            self.wlcg_version.as_ref().filter(|version| version.split('.').next() != Some("1"))
        {
            return Err(format!("its wlcg.ver is {version:?}, and this site knows version 1"));
        }
        let known =
            |version: &&String| ["scitoken:1.", "scitoken:2."].iter().any(|known| version.starts_with(known));
        if let Some(version) = self.scitokens_version.as_ref().filter(|version| !known(version)) {
            return Err(format!("its ver is {version:?}, and this site knows scitoken:1 and scitoken:2"));
        }
        let audience = match &self.aud {
            Some(Audience::One(one)) => std::slice::from_ref(one),
            Some(Audience::Several(several)) => several,
            None => &[],
        };
        if audience.iter().any(|one| own.contains(one) || ANY_AUDIENCE.contains(&one.as_str())) {
            return Ok(());
        }
        Err(format!("its audience is {audience:?}, and this site's is {own:?}"))
    }
}
