//! The certificate of the API over TCP: the admin's, or else one that the site signs itself.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use intertie_host::files::replace;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::config::Config;
use crate::folder::Folder;

/// The certificate's file and its key's.
pub(crate) fn files(config: &Config, folder: &Folder) -> [PathBuf; 2] {
    let named = config.api.certificate.as_ref().zip(config.api.key.as_ref());
    let own = || [folder.path().join("api.pem"), folder.keys().join("api.key")];
    named.map_or_else(own, |(one, other)| [one, other].map(|path| folder.path().join(path.get_ref())))
}

fn sign_own(config: &Config, [certificate, key]: &[PathBuf; 2]) -> Result<()> {
    let (mut params, secret) =
        (rcgen::CertificateParams::new(config.api_names())?, rcgen::KeyPair::generate()?);
    params.distinguished_name = rcgen::DistinguishedName::new();
    let name = format!("Intertie site {}", hex::encode(intertie_host::random::<6>()));
    params.distinguished_name.push(rcgen::DnType::CommonName, name);
    replace(key, secret.serialize_pem().as_bytes())?;
    replace(certificate, params.self_signed(&secret)?.pem().as_bytes())?;
    Ok(std::fs::set_permissions(certificate, std::os::unix::fs::PermissionsExt::from_mode(0o644))?)
}

/// `None` if the API does not listen on TCP.
pub(crate) fn prepare(config: &Config, folder: &Folder) -> Result<Option<TlsAcceptor>> {
    if config.api.listen().is_none() {
        return Ok(None);
    }
    let files = files(config, folder);
    if config.api.certificate.is_none() && !files.iter().all(|file| file.exists()) {
        sign_own(config, &files).with_context(|| format!("cannot make {}", files[0].display()))?;
    }
    load(config, folder).map(|(acceptor, _)| Some(acceptor))
}

/// With the site's own certificate of the chain.
pub(crate) fn load(config: &Config, folder: &Folder) -> Result<(TlsAcceptor, CertificateDer<'static>)> {
    let [certificate, key] = &files(config, folder);
    let unusable = |what, path: &Path| format!("cannot read the API's {what} as PEM from {}", path.display());
    let text = |path| std::fs::read_to_string(path).map(|text| text.replace('\u{feff}', ""));
    let chain = || {
        anyhow::Ok(
            CertificateDer::pem_slice_iter(text(certificate)?.as_bytes()).collect::<Result<Vec<_>, _>>()?,
        )
    };
    let chain = chain().with_context(|| unusable("certificate", certificate))?;
    let own = chain
        .first()
        .cloned()
        .with_context(|| format!("{}: it holds none", unusable("certificate", certificate)))?;
    let secret = || anyhow::Ok(PrivateKeyDer::from_pem_slice(text(key)?.as_bytes())?);
    let secret = secret().with_context(|| unusable("key", key))?;
    ensure!(
        key.canonicalize()?.starts_with(folder.keys().canonicalize()?),
        "{} lies where a guest or another user might read it; copy it into {}, and name that",
        key.display(),
        folder.keys().display()
    );
    let server = ServerConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, secret)
        .with_context(|| format!("{} and {} do not go together", certificate.display(), key.display()))?;
    Ok((Arc::new(server).into(), own))
}
