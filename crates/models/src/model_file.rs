//! A model's files, mapped and read as one.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use memmap2::Mmap;

use super::shards::Shards;
use super::{Architecture, Tensor, check_count, gguf, map_file};

/// A file, or all the shards of a model. They are mapped into memory, and must not change while they are.
pub struct ModelFile {
    shards: Shards,
    /// One for each shard, so at least one.
    files: Vec<Mmap>,
}

impl ModelFile {
    /// Maps a model, given its file, any of its shards, their safetensors index, or a folder that holds no other.
    pub fn open(path: &Path) -> Result<Self> {
        let shards = Shards::find(path)?;
        let open = |name: &Path| {
            let path = shards.folder.join(name);
            ensure!(path.try_exists().unwrap_or(true), "its shard {} is missing", name.display());
            map_file(&path).with_context(|| format!("cannot read {}", name.display()))
        };
        let files = shards.names.iter().map(|name| open(name)).try_collect()?;
        Ok(Self { shards, files })
    }

    /// Whether it starts as a GGUF file does.
    pub fn is_gguf(&self) -> bool {
        gguf::has_magic(&self.files[0])
    }

    /// The [`tensors`](super::tensors) of each shard in turn.
    pub fn tensors(&self) -> Result<(Vec<Tensor<'_>>, Architecture)> {
        if self.files.len() == 1 && self.shards.weight_map.is_empty() {
            return super::tensors(&self.files[0]);
        }
        let (Shards { names, weight_map, .. }, split) = (&self.shards, gguf::split(&self.files[0]).ok().flatten());
        let (mut all, mut seen, mut architecture) = (Vec::new(), HashSet::new(), None);
        for (index, (name, file)) in names.iter().zip(&self.files).enumerate() {
            let read = match split {
                Some(first) => gguf::read_shard(file, first, index + 1),
                None => super::tensors(file),
            };
            let (tensors, described) = read.with_context(|| format!("bad shard {}", name.display()))?;
            // Only the first shard has the model's metadata.
            architecture.get_or_insert(described);
            // Where two shards have a copy of a tensor, the index says which counts.
            for tensor in
                tensors.into_iter().filter(|tensor| weight_map.get(&tensor.name).is_none_or(|own| own == name))
            {
                ensure!(seen.insert(tensor.name.clone()), "the tensor {} is in more than one shard", tensor.name);
                all.push(tensor);
            }
            check_count(all.len())?;
        }
        for (tensor, name) in weight_map {
            ensure!(
                seen.contains(tensor),
                "its shard {} lacks the tensor {tensor}, which the index lists",
                name.display()
            );
        }
        let promised = split.and_then(|split| split.tensors).unwrap_or(all.len());
        ensure!(all.len() == promised, "its shards hold {} tensors, and their headers promise {promised}", all.len());
        Ok((all, architecture.unwrap_or_default()))
    }
}
