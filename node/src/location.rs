//! The URLs of the inputs and outputs of a task of GA4GH TES.

use std::fmt;
use std::path::{Component, PathBuf};
use std::str::FromStr;

use reqwest::Url;

pub(crate) enum Location {
    /// A path on the daemon's machine.
    Local(PathBuf),
    Remote(Remote),
}

#[derive(Clone, Debug)]
pub(crate) enum Remote {
    Bucket { bucket: String, key: String },
    Web(Url),
}

impl FromStr for Location {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let path = match text.split_once(':') {
            _ if text.starts_with('/') => PathBuf::from(text),
            Some((scheme, _)) if scheme.eq_ignore_ascii_case("file") => {
                let url =
                    Url::parse(text).ok().filter(|url| url.query().is_none() && url.fragment().is_none());
                url.and_then(|url| url.to_file_path().ok())
                    .ok_or("write it as file:///PATH, with any ? or # escaped")?
            }
            _ => return text.parse().map(Self::Remote),
        };
        let is_plain = path.to_str().is_some_and(|text| text.len() <= 4096 && !text.contains('\0'));
        match is_plain && !path.components().any(|part| part == Component::ParentDir) {
            true => Ok(Self::Local(path)),
            false => Err("a path is text of at most 4096 bytes, without `..`".into()),
        }
    }
}

impl FromStr for Remote {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.split_once("://").ok_or("it is neither an absolute path nor a URL")?;
        let remote = match scheme.to_ascii_lowercase().as_str() {
            "s3" => {
                let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
                Self::Bucket { bucket: bucket.into(), key: key.into() }
            }
            "https" => Self::Web(Url::parse(text).map_err(|error| error.to_string())?),
            _ => {
                let scheme = crate::screen::clipped(scheme);
                return Err(format!(
                    "the scheme {scheme}:// is not supported; use a path, file://, s3:// or https://"
                ));
            }
        };
        remote.checked()
    }
}

impl Remote {
    /// A server might take such a name to lie outside the place that it seems to be in.
    fn checked(self) -> Result<Self, String> {
        let is_plain = match &self {
            Self::Bucket { bucket, key } => {
                let is_allowed = |one: char| one.is_ascii_alphanumeric() || "._-".contains(one);
                bucket.starts_with(|one: char| one.is_ascii_alphanumeric())
                    && bucket.chars().all(is_allowed)
                    && !key.contains(char::is_control)
                    && !key.split(['/', '\\']).any(|part| [".", ".."].contains(&part))
            }
            Self::Web(url) => {
                let path = url.path().to_ascii_lowercase();
                url.username().is_empty()
                    && url.password().is_none()
                    && !["%2f", "%5c", "%25", "..;"].iter().any(|mark| path.contains(mark))
            }
        };
        is_plain
            .then_some(self)
            .ok_or("it holds a login, `..`, an escaped slash or another character that cannot be used".into())
    }

    /// Whether this is that place, or lies within it.
    pub(crate) fn is_within(&self, place: &Self) -> bool {
        let is_beneath = |path: &str, top: &str| {
            let top = top.trim_end_matches('/');
            top.is_empty()
                || path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        match (self, place) {
            (Self::Bucket { bucket, key }, Self::Bucket { bucket: theirs, key: top }) => {
                bucket == theirs && is_beneath(key, top)
            }
            (Self::Web(url), Self::Web(top)) => {
                url.origin() == top.origin() && is_beneath(url.path(), top.path())
            }
            _ => false,
        }
    }
}

/// It leaves out a query, which may hold a secret.
impl fmt::Display for Remote {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bucket { bucket, key } => write!(to, "s3://{bucket}/{key}"),
            Self::Web(url) => write!(to, "{}{}", url.origin().ascii_serialization(), url.path()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_leads_out_of_an_allowed_place() {
        let is_within = |url: &str, place: &str| {
            url.parse::<Remote>().is_ok_and(|url| url.is_within(&place.parse().unwrap()))
        };
        assert!(is_within("S3://lab/open/a b", "s3://lab/open/") && is_within("s3://lab/a", "s3://lab"));
        assert!(is_within("https://A.example:443/open/a?b", "https://a.example/open"));
        for url in [
            "s3://lab/opened",
            "s3://lab2/open/a",
            "s3://lab/open/../a",
            "s3://lab/open/..\\a",
            "https://lab/open/a",
        ] {
            assert!(!is_within(url, "s3://lab/open"), "{url}");
        }
        for rest in [
            "/open/../a",
            "/open/%2e%2e/a",
            "/open/..%2Fa",
            "/open/..;/a",
            ":8443/open/a",
            ".org/open/a",
            "@b.example/open/a",
            "/opened",
        ] {
            assert!(!is_within(&format!("https://a.example{rest}"), "https://a.example/open"), "{rest}");
        }
    }
}
