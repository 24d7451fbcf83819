"""Hard and symbolic links, which only local file systems have."""

import functools
import os
import shutil
from pathlib import PurePath

from ckpt.storage.location import Location


def clone_folder(source: Location, target: Location) -> bool:
    """Makes a folder whose files are hard links to those of another. Returns False where that is not allowed."""
    try:
        link = functools.partial(os.link, follow_symlinks=False)
        shutil.copytree(source.path, target.path, symlinks=True, copy_function=link)
    except OSError:
        return False
    return True


def inodes_below(folder: Location) -> dict[str, int]:
    """Returns the inode of each file below a folder, by its relative path. No link is followed."""
    inodes = {}
    for path, _, files in os.walk(folder.path):
        for name in files:
            file = os.path.join(path, name)
            inodes[os.path.relpath(file, folder.path)] = os.lstat(file).st_ino
    return inodes


def link_targets(location: Location) -> set[str]:
    """Returns every path that a link at or below this place needs, also the links that lie on its way."""
    if location.is_remote:
        return set()
    links = [location.path]
    for folder, subfolders, files in os.walk(location.path):
        links += [os.path.join(folder, name) for name in (*subfolders, *files)]
    links = [path for path in links if os.path.islink(path)]
    targets: set[str] = set()
    while links:
        link = links.pop()
        target = PurePath(os.path.dirname(link), os.readlink(link))
        for on_the_way in (target, *target.parents):
            path = os.path.join(os.path.realpath(on_the_way.parent), on_the_way.name)
            if path not in targets and os.path.islink(path):
                links.append(path)
            if on_the_way == target or os.path.islink(path):
                targets.add(os.path.normpath(path))
    return targets
