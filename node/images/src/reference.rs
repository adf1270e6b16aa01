//! The ways in which a user names an image.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::documents::Digest;

/// The registry of a name that begins with none, as in Docker.
pub(crate) const USUAL_REGISTRY: &str = "docker.io";

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Reference {
    /// `version` is a tag or a digest.
    Registry {
        host: String,
        repository: String,
        version: String,
    },
    /// An OCI folder, and a tag in it.
    Folder(PathBuf, Option<String>),
    Archive(PathBuf),
}

fn is_word(text: &str, marks: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || marks.contains(c);
    text.len() <= 255
        && text.starts_with(|c: char| c.is_ascii_alphanumeric() || "_[".contains(c))
        && text.chars().all(is_allowed)
}

impl Reference {
    pub(crate) fn parse(typed: &str) -> Result<Self> {
        let typed = typed.trim();
        if let Some(path) = typed.strip_prefix("docker-archive:") {
            return Ok(Self::Archive(path.into()));
        } else if let Some(rest) = typed.strip_prefix("oci:") {
            let tagged = rest.split_once(':').filter(|_| !Path::new(rest).is_dir());
            return Ok(tagged.map_or(Self::Folder(rest.into(), None), |(folder, tag)| {
                Self::Folder(folder.into(), Some(tag.into()))
            }));
        }
        let name = typed.strip_prefix("docker://").unwrap_or(typed);
        let (name, digest) = name.split_once('@').map_or((name, None), |(name, digest)| (name, Some(digest)));
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (host, name) =
            name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or((USUAL_REGISTRY, name));
        let (repository, tag) = name.split_once(':').unwrap_or((name, "latest"));
        ensure!(
            is_word(host, ".:-[]")
                && repository.split('/').all(|part| is_word(part, "._-"))
                && is_word(tag, "._-"),
            "write it as REGISTRY/NAME:TAG, oci:FOLDER:TAG or docker-archive:FILE"
        );
        ensure!(
            !repository.ends_with(".sif"),
            "Apptainer's own format cannot be read; name the image that it was built from"
        );
        let version =
            digest.map(str::parse::<Digest>).transpose()?.map_or(tag.into(), |digest| digest.to_string());
        let start = if host == USUAL_REGISTRY && !repository.contains('/') { "library/" } else { "" };
        Ok(Self::Registry {
            host: host.to_ascii_lowercase(),
            repository: format!("{start}{repository}"),
            version,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_docker_reads_them() {
        let digest = format!("sha256:{}", "ab".repeat(32));
        let cases = [
            ("debian", "docker.io library/debian latest".into()),
            (" docker://rocker/r-ver:4.4 ", "docker.io rocker/r-ver 4.4".into()),
            ("localhost:5000/a/b", "localhost:5000 a/b latest".into()),
            (&format!("Example.org/a:1@{digest}"), format!("example.org a {digest}")),
        ];
        for (typed, wanted) in cases {
            let Reference::Registry { host, repository, version } = Reference::parse(typed).unwrap() else {
                panic!("{typed}")
            };
            assert_eq!(format!("{host} {repository} {version}"), wanted);
        }
        for typed in [
            "",
            "a/../b",
            "a?b",
            "example.org/a:../b",
            "a@sha256:00",
            "x@y.org/a",
            "./a.sif",
            "a.sif",
            "https://example.org/a",
        ] {
            assert!(Reference::parse(typed).is_err(), "{typed}");
        }
    }
}
