// A worker thread that reads the server's commands, so that an interrupt arrives while a cell is busy.
'use strict'

const { Session } = require('node:inspector')
const { Socket } = require('node:net')
const { createInterface } = require('node:readline')
const { parentPort, workerData } = require('node:worker_threads')

// How long the main thread has to end a cell by itself before the code that it runs is terminated.
const GRACE_MS = 500

/** @type {{ commands: number, runningCell: Int32Array }} */
const { commands, runningCell } = workerData

/** @param {number} cell */
function terminateIfRunning(cell) {
  if (Atomics.load(runningCell, 0) !== cell) return
  const session = new Session()
  session.connectToMainThread()
  session.post('Runtime.terminateExecution', () => {
    session.disconnect()
    parentPort?.postMessage({ cell, interrupt: true })
  })
}

createInterface({ input: new Socket({ fd: commands, writable: false }) })
  .on('line', (line) => {
    const command = JSON.parse(line)
    parentPort?.postMessage(command)
    if (command.interrupt) setTimeout(terminateIfRunning, GRACE_MS, command.cell)
  })
  .on('close', () => process.kill(process.pid, 'SIGKILL'))
