//! How one process's libraries depend on each other.
//!
//! That tells those which MPI may call from those which only the application does. It matters
//! where a stack cannot be walked to its end, as in hand-written BLAS kernels: a thread in the
//! application's own code is still known to be useful.

use super::image::{Image, Kind};
use ballast_common::unwind::Owner;
use itertools::Itertools;
use std::collections::VecDeque;

/// For each image, how many steps of "needs" lead to it from the nearest of `roots`.
/// An image may be listed more than once, as when a hook has split its mapping.
pub fn distances(images: &[&Image], roots: impl Iterator<Item = usize>) -> Vec<Option<u32>> {
    let named =
        images.iter().enumerate().filter_map(|(index, it)| Some((it.soname.as_ref()?, index)));
    let by_name = named.into_group_map();
    let mut queue: VecDeque<_> = roots.map(|root| (root, 0)).collect();
    let mut distances = vec![None; images.len()];
    while let Some((index, distance)) = queue.pop_front() {
        if distances[index].is_none() {
            distances[index] = Some(distance);
            let needed = images[index].needed.iter().filter_map(|name| by_name.get(name)).flatten();
            queue.extend(
                needed.filter(|&&it| distances[it].is_none()).map(|&it| (it, distance + 1)),
            );
        }
    }
    distances
}

/// The owner of each of one process's `images`, of which `program` is the executable.
pub fn owners(images: &[&Image], program: Option<&Image>) -> Vec<Owner> {
    // A program with MPI linked in needs the application's libraries as well as MPI's.
    let is_program = |image| program.is_some_and(|program| std::ptr::eq(program, image));
    let is_libc =
        |image: &Image| image.soname.as_ref().is_some_and(|name| name.starts_with("libc."));
    let roots =
        images.iter().positions(|&it| is_libc(it) || it.kind != Kind::Other && !is_program(it));
    distances(images, roots)
        .into_iter()
        .map(|it| it.map_or(Owner::APPLICATION, |_| Owner::SHARED))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(kind: Kind, soname: &str, needed: &[&str]) -> Image {
        let needed = needed.iter().map(ToString::to_string).collect();
        Image { kind, soname: Some(soname.into()), needed, ..Image::default() }
    }

    #[test]
    fn what_mpi_and_its_components_need_is_shared() {
        let images = [
            image(Kind::Other, "app", &["mpi", "blas"]),
            image(Kind::Other, "blas", &["m"]),
            image(Kind::Mpi, "mpi", &["m"]),
            image(Kind::Other, "m", &[]),
            image(Kind::Other, "m", &[]),
            image(Kind::Component, "pml", &["mpi", "event"]),
            image(Kind::Other, "event", &["event"]),
        ];
        let owners = owners(&images.each_ref(), Some(&images[0]));
        assert_eq!(owners[..2], [Owner::APPLICATION; 2]);
        assert_eq!(owners[2..], [Owner::SHARED; 5]);
    }

    #[test]
    fn a_static_mpi_leaves_the_programs_libraries_to_the_application() {
        let images = [
            image(Kind::Mpi, "app", &["blas", "ucp", "libc.so.6"]),
            image(Kind::Other, "blas", &[]),
            image(Kind::Transport, "ucp", &[]),
            image(Kind::Other, "libc.so.6", &[]),
        ];
        let expected = [Owner::APPLICATION, Owner::APPLICATION, Owner::SHARED, Owner::SHARED];
        assert_eq!(owners(&images.each_ref(), Some(&images[0])), expected);
    }
}
