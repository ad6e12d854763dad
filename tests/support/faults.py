"""Damages a file, and shows what a fault left behind."""

import psutil


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


def cut_short(path):
    path.write_bytes(path.read_bytes()[:5000])


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
