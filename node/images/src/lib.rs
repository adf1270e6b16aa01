//! Container images, from a registry, an OCI folder or a Docker archive. A process with the user's rights reads an image and merges its
//! layers into one folder, which then travels as any other tree. So a host never sees a layer, a registry or a credential.
//!
//! This crate is internal to Intertie, and its items may change in any release.

mod archive;
mod documents;
mod layers;
mod reference;
mod registry;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use intertie_protocol::Hash;
use sha2::Digest as _;
use sha2::Sha256;

use self::archive::Archive;
pub use self::documents::Settings;
use self::documents::{Config, Digest, Manifest, read_document};
use self::layers::Merged;
use self::reference::Reference;
use self::registry::Registry;

const MOST_LAYERS: usize = 512;
/// An index may lead to a further index.
const DEEPEST_INDEX: usize = 4;

/// Where an image's parts are read from.
enum Source {
    Registry(Box<Registry>),
    Folder(PathBuf),
    Archive(Archive),
}

impl Source {
    /// Opens a config or a layer. Its name is its digest, or its path in an archive.
    fn open(&self, name: &str) -> Result<Box<dyn Read>> {
        Ok(match self {
            Self::Registry(registry) => Box::new(registry.get("blobs", name)?),
            Self::Folder(folder) => {
                let path = folder.join("blobs").join(name.replace(':', "/"));
                Box::new(File::open(&path).with_context(|| format!("cannot read {}", path.display()))?)
            }
            Self::Archive(archive) => Box::new(archive.open(name)?),
        })
    }

    fn manifest(&self, digest: Digest) -> Result<Manifest> {
        let bytes = match self {
            Self::Registry(registry) => Box::new(registry.get("manifests", &digest.to_string())?),
            _ => self.open(&digest.to_string())?,
        };
        Ok(read_document(bytes, Some(digest))?.0)
    }
}

/// An image whose config has been read, and whose layers have not.
pub struct Image {
    source: Source,
    /// The digest of its config, which Docker calls the image's id. It covers the content of all layers.
    pub id: Hash,
    /// As Rust and a pool's attribute name it, such as `x86_64`.
    pub architecture: String,
    pub settings: Settings,
    /// Each layer by its name in the source, with the digest of its content.
    layers: Vec<(String, Digest)>,
    /// The bytes of the layers as they are stored.
    pub stored_bytes: u64,
}

/// Where a name says that an image is.
pub enum Origin {
    Registry(String),
    Path(PathBuf),
}

impl Origin {
    pub fn of(typed: &str) -> Result<Self> {
        Ok(match Reference::parse(typed)? {
            Reference::Registry { host, .. } => Self::Registry(host),
            Reference::Folder(path, _) | Reference::Archive(path) => Self::Path(path),
        })
    }
}

impl Image {
    /// Reads the image that a user has named.
    pub fn find(typed: &str) -> Result<Self> {
        let (source, mut manifest) = match Reference::parse(typed)? {
            Reference::Archive(path) => {
                let archive = Archive::index(&path)?;
                let (config, layers, bytes) = archive.image()?;
                return Self::read(Source::Archive(archive), (&config, None), layers, bytes);
            }
            Reference::Folder(folder, tag) => {
                let index = folder.join("index.json");
                let index = File::open(&index).with_context(|| format!("cannot read {}", index.display()))?;
                (Source::Folder(folder), read_document::<Manifest>(index, None)?.0.with_tag(tag.as_deref())?)
            }
            Reference::Registry { host, repository, version } => {
                let registry = Registry::new(host, repository)?;
                let manifest = read_document(registry.get("manifests", &version)?, version.parse().ok())?.0;
                (Source::Registry(registry.into()), manifest)
            }
        };
        for _ in 0..DEEPEST_INDEX {
            if manifest.config.is_none() {
                manifest = source.manifest(manifest.choice()?)?;
            }
        }
        let config = manifest.config.context("its indices lead to no image")?.digest;
        let bytes = manifest.layers.iter().fold(0, |sum, layer| layer.size.saturating_add(sum));
        let layers = manifest.layers.iter().map(|layer| layer.digest.to_string()).collect();
        Self::read(source, (&config.to_string(), Some(config)), layers, bytes)
    }

    fn read(
        source: Source,
        (config, digest): (&str, Option<Digest>),
        layers: Vec<String>,
        stored_bytes: u64,
    ) -> Result<Self> {
        let (config, id): (Config, _) =
            read_document(source.open(config)?, digest).context("in its config")?;
        ensure!(config.platform.os == "linux", "it is for {:?}, and not for Linux", config.platform.os);
        ensure!(layers.len() <= MOST_LAYERS, "it has more than {MOST_LAYERS} layers");
        ensure!(
            layers.len() == config.rootfs.diff_ids.len(),
            "its manifest and its config list different layers"
        );
        let (architecture, layers) =
            (config.platform.architecture().into(), layers.into_iter().zip(config.rootfs.diff_ids).collect());
        Ok(Self {
            source,
            id,
            architecture,
            settings: config.config.unwrap_or_default(),
            layers,
            stored_bytes,
        })
    }

    /// Merges the layers into a new folder within `scratch`, and gives its path. The layers may unpack to `most` bytes in all.
    /// `read` hears of each stretch of stored bytes.
    pub fn unpack(&self, scratch: &Path, most: u64, read: impl Fn(usize)) -> Result<PathBuf> {
        let mut merged = Merged::new(scratch, most);
        for (number, (name, digest)) in (1..).zip(&self.layers) {
            let mut apply = || {
                let stored = Watched { from: self.source.open(name)?, see: |bytes: &[u8]| read(bytes.len()) };
                let mut hasher = Sha256::new();
                merged.apply(Watched {
                    from: decompressed(stored)?,
                    see: |bytes: &[u8]| hasher.update(bytes),
                })?;
                ensure!(Hash(hasher.finalize().into()) == digest.0, "its content does not match its digest");
                Ok(())
            };
            apply().with_context(|| format!("in its layer {number}"))?;
        }
        merged.complete(self.settings.folder())?;
        merged.write_out()
    }
}

/// A Docker archive does not say how its layers are compressed, so their first bytes decide.
fn decompressed<'a>(stored: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let (mut stored, mut start) = (BufReader::with_capacity(64 << 10, stored), Vec::new());
    stored.by_ref().take(4).read_to_end(&mut start)?;
    let whole: Box<dyn BufRead> = Box::new(io::Cursor::new(start.clone()).chain(stored));
    Ok(match start[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        [0x28, 0xb5, 0x2f, 0xfd] => Box::new(zstd::Decoder::with_buffer(whole)?),
        _ => whole,
    })
}

/// A reader that shows all that it reads to a function.
struct Watched<R, F> {
    from: R,
    see: F,
}

impl<R: Read, F: FnMut(&[u8])> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.from.read(buffer).inspect(|count| (self.see)(&buffer[..*count]))
    }
}
