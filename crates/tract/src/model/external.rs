//! The files beside a model that hold its weights.

use std::path::{Component, Path, PathBuf};

use tract_onnx::data_resolver::{MmapDataResolver, ModelDataResolver};
use tract_onnx::tract_core::internal::*;

/// A model must not be able to read any file on the machine, so links are followed only into folders that are its own.
#[derive(Default)]
pub struct ExternalData {
    /// Where the model's file lies, if it is itself a link. ONNX Runtime allows the same.
    pub real_folder: Option<PathBuf>,
}

/// In Hugging Face's cache, each file under `snapshots` is a link into the `blobs` beside that.
fn blobs(folder: &Path) -> Option<PathBuf> {
    Some(folder.ancestors().find(|ancestor| ancestor.ends_with("snapshots"))?.with_file_name("blobs"))
}

impl ModelDataResolver for ExternalData {
    fn read_bytes_from_path(
        &self,
        bytes: &mut Vec<u8>,
        path: &Path,
        offset: usize,
        len: Option<usize>,
    ) -> TractResult<()> {
        MmapDataResolver.read_bytes_from_path(bytes, path, offset, len)
    }

    fn read_external(
        &self,
        bytes: &mut Vec<u8>,
        folder: &str,
        location: &str,
        offset: usize,
        len: Option<usize>,
    ) -> TractResult<()> {
        let is_below =
            Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(is_below, "external data `{location}` is not inside the model's folder");
        let folder = Path::new(".").join(folder).canonicalize()?;
        let path =
            folder.join(location).canonicalize().with_context(|| format!("cannot find external data `{location}`"))?;
        let mut allowed = [blobs(&folder), self.real_folder.clone(), Some(folder)].into_iter().flatten();
        ensure!(
            allowed.any(|allowed| path.starts_with(allowed)),
            "external data `{location}` links out of the model's folder"
        );
        self.read_bytes_from_path(bytes, &path, offset, len)
    }
}
