// A sandbox's files. A file is shown only as text, and is saved only as bytes of no type.

import { call, openFile, readStart } from './api.js'
import { empty, failure, h, loading, messageOf, show, table, toast } from './dom.js'
import { bytes, counted, relative, visible } from './format.js'

/** @typedef {{name: string, path: string, type: string, size: string, permissions: string, owner: string, modifiedTime: string}} Entry */

const MAX_ROWS = 1000
const MAX_PREVIEW = 100_000
/** A download is held in the browser until it is whole. */
const MAX_DOWNLOAD = 2 ** 30

/** @type {(entry: Entry) => boolean} */
const isFolder = ({ type }) => type === 'FILE_TYPE_DIRECTORY'

/** @type {import('./sandbox.js').Tab} */
export function filesTab(sandbox, signal) {
  const address = h('input', { class: 'id', 'aria-label': 'Path', spellcheck: 'false' })
  const content = h('div', { tabindex: -1 })
  let latest = 0

  /** @type {(entry: Entry) => Promise<void>} */
  const download = async ({ name, path, size }) => {
    if (Number(size) > MAX_DOWNLOAD) throw new Error(`The console downloads up to ${bytes(MAX_DOWNLOAD)}: use an SDK.`)
    const blob = await (await openFile(sandbox, path, signal)).blob()
    const href = URL.createObjectURL(new Blob([blob], { type: 'application/octet-stream' }))
    h('a', { href, download: name }).click()
    URL.revokeObjectURL(href)
  }

  /** @type {(entry: Entry) => Promise<HTMLElement>} */
  const preview = async (entry) => {
    const [text, isCut] = await readStart(sandbox, entry.path, MAX_PREVIEW, signal)
    const save = () => download(entry).catch((error) => toast('failure', messageOf(error)))
    return h('div', {},
      text.includes('\0') ? empty('This file is not text') : h('pre', { tabindex: 0 }, visible(text.replaceAll('\r\n', '\n'))),
      h('footer', {},
        h('span', { class: 'muted' }, `${bytes(Number(entry.size))}${isCut ? ', of which only the start is shown' : ''}`),
        h('button', { click: save }, 'Download')))
  }

  /** @type {(folder: Entry) => Promise<HTMLElement>} */
  const list = async ({ path }) => {
    /** @type {Entry[]} */
    const entries = (await call(sandbox, 'filesystem.Filesystem/ListDir', { path, depth: 1 }, signal)).entries
    if (entries.length === 0) return empty('This folder is empty')
    entries.sort((left, right) => Number(isFolder(right)) - Number(isFolder(left)) || (left.name < right.name ? -1 : 1))
    const row = (/** @type {Entry} */ entry) => [
      h('button', { class: 'link', click: () => open(entry.path) }, visible(entry.name) + (isFolder(entry) ? '/' : '')),
      !isFolder(entry) && bytes(Number(entry.size)),
      h('code', {}, entry.permissions),
      visible(entry.owner),
      relative(entry.modifiedTime),
    ]
    return h('div', {},
      table(['Name', 'Size', 'Mode', 'Owner', 'Modified'], entries.slice(0, MAX_ROWS).map(row)),
      entries.length > MAX_ROWS && h('footer', { class: 'muted' }, `The first ${MAX_ROWS} of ${counted(entries.length, 'entry', 'entries')}`))
  }

  /** @type {(path: string) => Promise<void>} */
  const open = async (path) => {
    const own = ++latest
    if (content.contains(document.activeElement)) content.focus()
    show(content, loading())
    const load = async () => {
      const { entry } = await call(sandbox, 'filesystem.Filesystem/Stat', { path }, signal)
      if (own === latest) address.value = entry.path
      return isFolder(entry) ? list(entry) : preview(entry)
    }
    const element = await load().catch(failure)
    if (own === latest) show(content, element)
  }

  /** @type {(event: Event) => void} */
  const submit = (event) => {
    event.preventDefault()
    open(address.value)
  }

  open('.')
  return h('div', { class: 'card' },
    h('form', { class: 'bar', submit },
      h('button', { type: 'button', click: () => open(`${address.value}/..`) }, 'Up'), address, h('button', {}, 'Open')),
    content)
}
