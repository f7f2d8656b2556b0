//! What the guest can address: its RAM and its read-only image.
#![allow(unsafe_code, reason = "lends mappings to KVM and to the devices")]

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use thawbox_pager::{Mapping, Memory, Pager};
use thawbox_protocol::monitor::jail::Isolation;
use thawbox_snapshot::PAGE;
use thawbox_store::IoContext;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use crate::arch::layout::{self, BLOCK_BYTES, PAGE_BYTES};
use crate::error::{Error, HostContext};
use crate::failure::fail;
use crate::jail::{Role, SeccompGuard};

/// The guest's address space. It lives until the process exits, since KVM and every thread hold its addresses.
pub struct AddressSpace {
    pub ram: Memory,
    pub image: Arc<Mapping>,
    /// RAM by guest address, for devices. It leaves out the image, so that no device can be told to write there.
    pub dma: GuestMemoryMmap,
    /// RAM and the image, for what devices only read. A program can write its own constants straight to a file.
    pub readable: GuestMemoryMmap,
}

impl AddressSpace {
    pub fn new(ram: Memory, image: Arc<Mapping>) -> Result<&'static Self, Error> {
        let wrap = |(address, bytes): (*mut libc::c_void, usize), protection, guest_address| {
            // SAFETY: the span is mapped, and stays so because neither `ram` nor `image` is ever dropped.
            let mapping =
                unsafe { MmapRegion::build_raw(address.cast(), bytes, protection, libc::MAP_PRIVATE) };
            GuestRegionMmap::new(mapping.ok()?, GuestAddress(guest_address))
        };
        let memory = |image: Option<_>| {
            let in_ram = layout::ram_regions(0..ram.mapping().pages()).map(|region| {
                wrap(ram.mapping().span(region.pages), libc::PROT_READ | libc::PROT_WRITE, region.address)
            });
            let regions: Option<Vec<_>> = in_ram.chain(image).collect();
            let memory = regions.and_then(|regions| GuestMemoryMmap::from_regions(regions).ok());
            memory.ok_or(Error::VmSize("that size of memory"))
        };
        let image_address = layout::image_address(ram.mapping().pages() * PAGE_BYTES);
        let image_region = wrap(image.span(0..image.pages()), libc::PROT_READ, image_address);
        let dma = memory(None)?;
        let readable = memory(Some(image_region))?;
        Ok(Box::leak(Box::new(Self { ram, image, dma, readable })))
    }

    pub fn ram_bytes(&self) -> u64 {
        self.ram.mapping().pages() * PAGE_BYTES
    }

    /// The guest addresses of the image's `pages`.
    pub fn image_range(&self, pages: Range<u64>) -> Range<u64> {
        let address =
            |page: u64| layout::image_address(self.ram_bytes()) + page.min(self.image.pages()) * PAGE_BYTES;
        address(pages.start)..address(pages.end)
    }

    pub fn register(&'static self, vm: &VmFd) -> Result<(), Error> {
        let ram = self.ram.mapping();
        let in_ram =
            layout::ram_regions(0..ram.pages()).map(|region| (ram.span(region.pages), region.address, 0));
        let image = (self.image.span(0..self.image.pages()), self.image_range(0..0).start, KVM_MEM_READONLY);
        for (slot, ((address, bytes), guest_phys_addr, flags)) in (0..).zip(in_ram.chain([image])) {
            let region = kvm_userspace_memory_region {
                slot,
                flags,
                guest_phys_addr,
                memory_size: bytes as u64,
                userspace_addr: address.addr() as u64,
            };
            // SAFETY: the span stays mapped for the life of the process, and slots do not overlap.
            unsafe { vm.set_user_memory_region(region) }.host("give the guest its memory")?;
        }
        Ok(())
    }
}

/// How the pages of an image reach the guest.
#[derive(Clone, Copy)]
pub enum ImageMapping {
    /// From a mapping, so that all guests share the host's cached copy.
    Shared,
    /// As copies, this many at a time. One at a time shows exactly which are touched.
    Copied(u64),
}

/// An image that is open, and has addresses.
pub struct Image {
    file: File,
    path: PathBuf,
    mapping: Arc<Mapping>,
    pager: Option<(Pager, u64)>,
}

impl ImageMapping {
    pub fn under(isolation: &Isolation) -> Self {
        if isolation.private_pages { Self::Copied(16) } else { Self::Shared }
    }
}

impl Image {
    pub fn open(path: &Path, image_mapping: ImageMapping) -> Result<Self, Error> {
        let file = File::open(path).io_context("open", path)?;
        let bytes = file.metadata().io_context("inspect", path)?.len();
        if bytes == 0 || !bytes.is_multiple_of(BLOCK_BYTES) {
            return Err(Error::VmSize("an image that is not padded to 2 MiB"));
        }
        let pager =
            if let ImageMapping::Copied(group) = image_mapping { Some((Pager::new()?, group)) } else { None };
        Ok(Self { file, path: path.into(), mapping: Arc::new(Mapping::new(bytes / PAGE_BYTES)?), pager })
    }

    pub fn map(self) -> Result<Arc<Mapping>, Error> {
        let Self { file, path, mapping, pager } = self;
        let Some((pager, group)) = pager else {
            mapping.map_file(0..mapping.pages(), &file, 0, false)?;
            return Ok(mapping);
        };
        let mut content = [0; PAGE];
        let copier = pager.clone();
        let image = Arc::clone(&mapping);
        let serve = move |wanted: u64| {
            let first = wanted - wanted % group;
            for page in first..first + group {
                file.read_exact_at(&mut content, page * PAGE_BYTES).io_context("read", &path)?;
                copier.copy(&image, page, &content)?;
            }
            copier.wake(&image, first..first + group)
        };
        let seccomp = SeccompGuard::new(Role::Pager);
        pager.catch_missing(&mapping, 0..mapping.pages())?;
        pager.serve(Arc::clone(&mapping), || seccomp.apply(), serve, fail)?;
        Ok(mapping)
    }
}
