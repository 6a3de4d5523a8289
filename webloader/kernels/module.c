/* The kernels as Python functions, which _native.pyi describes. Their long loops run without the GIL. */
/* No format here has a "#": built on Python 3.13 or later, those fail on the earlier ones that a wheel also serves. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <sys/uio.h>

#include "png.h"
#include "tar.h"

bool use_avx2;

/* Arguments */

/* An array of bytes or float32, whose last three axes are an image's. */
static bool as_image(const Py_buffer *view, int dimensions, Image *image) {
    bool is_float = strcmp(view->format, "f") == 0;
    if (view->ndim != dimensions || !(is_float || strcmp(view->format, "B") == 0)) return false;
    const Py_ssize_t *shape = view->shape + dimensions - 3, *steps = view->strides + dimensions - 3;
    if (shape[0] > LONGEST_SIDE || shape[1] > LONGEST_SIDE || shape[2] < 1 || shape[2] > MOST_CHANNELS) return false;
    *image = (Image){view->buf, (int)shape[0], (int)shape[1], (int)shape[2], steps[0], steps[1], steps[2], is_float};
    /* NumPy's step along an axis of length 1 may be anything. */
    if (image->width == 1) image->column_step = value_size(image);
    return true;
}

/* Converters for PyArg_ParseTuple, which calls them with no object to undo their work. */
static int convert_array(PyObject *object, Py_buffer *view, int flags) {
    if (!object) PyBuffer_Release(view);
    return object && PyObject_GetBuffer(object, view, flags) == 0 ? Py_CLEANUP_SUPPORTED : 0;
}

static int readable(PyObject *object, void *view) { return convert_array(object, view, PyBUF_RECORDS_RO); }

static int writable(PyObject *object, void *view) { return convert_array(object, view, PyBUF_RECORDS); }

/* Where a member lies if its cell is None. */
typedef struct {
    int64_t descriptor, offset, size;
} Place;

static bool has_a_place_for_each(PyObject *cells, const Py_buffer *places) {
    return places->len == PyList_Size(cells) * (Py_ssize_t)sizeof(Place);
}

/* Images */

static PyObject *py_decode_jpeg(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer data, out;
    int factor, top, left;
    if (!PyArg_ParseTuple(arguments, "y*iiiO&", &data, &factor, &top, &left, writable, &out)) return NULL;
    Image to;
    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = as_image(&out, 3, &to) && decode_jpeg(data.buf, data.len, factor, top, left, &to);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data), PyBuffer_Release(&out);
    return PyBool_FromLong(done);
}

static PyObject *py_resize(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer pixels, out;
    Axis rows, columns;
    int bicubic, down_first, flip;
    if (!PyArg_ParseTuple(arguments, "O&(ffii)(ffii)pppO&", readable, &pixels, &rows.start, &rows.end, &rows.resized,
                          &rows.first, &columns.start, &columns.end, &columns.resized, &columns.first, &bicubic,
                          &down_first, &flip, writable, &out)) {
        return NULL;
    }
    Resize resize = {rows, columns, bicubic, down_first, flip};
    Image from, to;
    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = as_image(&pixels, 3, &from) && as_image(&out, 3, &to) && resize_image(&from, &resize, &to);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&pixels), PyBuffer_Release(&out);
    return PyBool_FromLong(done);
}

/* Gives up if `inflate` raises an Exception, and leaves any other error set. */
static bool inflate_and_unfilter(const Png *png, PyObject *inflate, const Image *to) {
    PyObject *stream = PyMemoryView_FromMemory((char *)png->stream, png->stream_size, PyBUF_READ);
    PyObject *inflated = stream ? PyObject_CallFunction(inflate, "On", stream, (Py_ssize_t)png->inflated_size) : NULL;
    bool done = inflated && PyByteArray_Check(inflated) && (size_t)PyByteArray_Size(inflated) == png->inflated_size;
    if (done) {
        uint8_t *rows = (uint8_t *)PyByteArray_AsString(inflated);
        Py_BEGIN_ALLOW_THREADS
        done = unfilter_png(png, rows, to);
        Py_END_ALLOW_THREADS
    }
    Py_XDECREF(stream), Py_XDECREF(inflated);
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    return done;
}

static bool decode_png(const uint8_t *data, size_t size, PyObject *inflate, const Image *to) {
    Png png;
    bool done = read_png_chunks(data, size, to, &png) && inflate_and_unfilter(&png, inflate, to);
    free(png.joined);
    return done;
}

static bool decode_png_member(PyObject *cell, Place place, PyObject *inflate, const Image *to) {
    bool done = false;
    Py_buffer view;
    if (cell == Py_None && place.size > 0) {
        uint8_t *data = malloc(place.size);
        Py_BEGIN_ALLOW_THREADS
        done = data && pread((int)place.descriptor, data, place.size, place.offset) == place.size;
        Py_END_ALLOW_THREADS
        done = done && decode_png(data, place.size, inflate, to);
        free(data);
    } else if (PyObject_CheckBuffer(cell) && PyObject_GetBuffer(cell, &view, PyBUF_SIMPLE) == 0) {
        done = decode_png(view.buf, view.len, inflate, to);
        PyBuffer_Release(&view);
    }
    return done;
}

static PyObject *py_decode_pngs(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *cells, *inflate;
    Py_buffer places, out;
    Py_ssize_t row;
    if (!PyArg_ParseTuple(arguments, "O!y*nOO&", &PyList_Type, &cells, &places, &row, &inflate, writable, &out)) {
        return NULL;
    }
    Image to;
    if (row >= 0 && as_image(&out, 4, &to) && has_a_place_for_each(cells, &places)) {
        for (Py_ssize_t count = MIN(PyList_Size(cells), out.shape[0]); row < count; row++) {
            PyObject *cell = PyList_GetItem(cells, row);
            Place place;
            memcpy(&place, (Place *)places.buf + row, sizeof place);
            to.data = (uint8_t *)out.buf + row * out.strides[0];
            if (!cell || !decode_png_member(cell, place, inflate, &to)) break;
        }
    }
    PyBuffer_Release(&places), PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(row);
}

/* Members */

/* Splits a member into its two parts. One that came with the table is copied now, and its place is struck out. */
static bool take_cell(PyObject *cell, Place *place, const struct iovec parts[2]) {
    if (cell == Py_None) return place->descriptor >= 0;
    Py_buffer view;
    if (!PyObject_CheckBuffer(cell) || PyObject_GetBuffer(cell, &view, PyBUF_SIMPLE) != 0) return false;
    bool whole = view.len == place->size;
    if (whole) {
        memcpy(parts[0].iov_base, view.buf, parts[0].iov_len);
        memcpy(parts[1].iov_base, (uint8_t *)view.buf + parts[0].iov_len, parts[1].iov_len);
    }
    PyBuffer_Release(&view);
    place->descriptor = -1;
    return whole;
}

static bool gather(PyObject *cells, const Py_buffer *places, const Py_buffer *heads, const Py_buffer *bodies) {
    Py_ssize_t count = PyList_Size(cells), used = 0;
    if (!count || !has_a_place_for_each(cells, places)) return false;
    Py_ssize_t head = heads->len / count;
    struct {
        Place place;
        struct iovec parts[2];
    } *reads = malloc(count * sizeof *reads);
    bool done = reads != NULL;
    for (Py_ssize_t row = 0; done && row < count; row++) {
        Place *place = memcpy(&reads[row].place, (Place *)places->buf + row, sizeof(Place));
        if (!(done = place->size >= head && place->size - head <= bodies->len - used)) break;
        reads[row].parts[0] = (struct iovec){(uint8_t *)heads->buf + row * head, head};
        reads[row].parts[1] = (struct iovec){(uint8_t *)bodies->buf + used, place->size - head};
        used += place->size - head;
        done = take_cell(PyList_GetItem(cells, row), place, reads[row].parts);
    }
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t row = 0; done && row < count; row++) {
        Place place = reads[row].place;
        done = place.descriptor < 0 || preadv((int)place.descriptor, reads[row].parts, 2, place.offset) == place.size;
    }
    Py_END_ALLOW_THREADS
    free(reads);
    return done && used == bodies->len;
}

static PyObject *py_gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *cells;
    Py_buffer places, heads, bodies;
    if (!PyArg_ParseTuple(arguments, "O!y*w*w*", &PyList_Type, &cells, &places, &heads, &bodies)) return NULL;
    bool done = gather(cells, &places, &heads, &bodies);
    PyBuffer_Release(&places), PyBuffer_Release(&heads), PyBuffer_Release(&bodies);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(done);
}

/* Tar */

/* From a tuple of kinds, each a tuple of (suffix, wanted). The texts last as long as that tuple does. */
static bool read_kinds(PyObject *kinds, Walk *walk) {
    walk->kind_count = (int)MIN(PyTuple_Size(kinds), MOST_KINDS);
    walk->width = 0;
    for (int n = 0; n < walk->kind_count; n++) {
        PyObject *members = PyTuple_GetItem(kinds, n);
        SampleKind *kind = &walk->kinds[n];
        Py_ssize_t count = PyTuple_Size(members), size;
        if (count < 0) return false;
        kind->count = count > MOST_MEMBERS ? 0 : (int)count; /* which no sample matches */
        int width = 0, wanted;
        for (int place = 0; place < kind->count; place++, width += wanted) {
            PyObject *name;
            char *suffix;
            if (!PyArg_ParseTuple(PyTuple_GetItem(members, place), "Sp", &name, &wanted)) return false;
            if (PyBytes_AsStringAndSize(name, &suffix, &size)) return false;
            kind->suffixes[place] = (Text){(const uint8_t *)suffix, size};
            kind->wanted[place] = wanted;
        }
        walk->width = MAX(walk->width, width);
    }
    return true;
}

static PyObject *samples_as_tuple(const Samples *samples, int width) {
    Py_ssize_t rows = samples->count, cells = rows * width, number = sizeof(int64_t);
    PyObject *keys = PyList_New(rows), *members = PyList_New(cells);
    bool made = keys && members;
    for (Py_ssize_t row = 0; made && row < rows; row++) {
        PyObject *key = PyBytes_FromStringAndSize((const char *)samples->keys[row].bytes, samples->keys[row].size);
        made = key && PyList_SetItem(keys, row, key) == 0;
    }
    for (Py_ssize_t cell = 0; made && cell < cells; cell++) {
        const char *bytes = (const char *)samples->members[cell];
        PyObject *member = bytes ? PyBytes_FromStringAndSize(bytes, samples->sizes[cell]) : Py_NewRef(Py_None);
        made = member && PyList_SetItem(members, cell, member) == 0;
    }
    PyObject *result = NULL;
    if (made) {
        result = Py_BuildValue("OONNNN", keys, members,
                               PyBytes_FromStringAndSize((const char *)samples->kinds, rows * number),
                               PyBytes_FromStringAndSize((const char *)samples->ends, rows * number),
                               PyBytes_FromStringAndSize((const char *)samples->offsets, cells * number),
                               PyBytes_FromStringAndSize((const char *)samples->sizes, cells * number));
    }
    Py_XDECREF(keys), Py_XDECREF(members);
    return result;
}

static PyObject *py_walk_samples(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Walk walk;
    Py_buffer memory;
    PyObject *kinds, *result = NULL;
    long long base, start, stop, largest_inline, largest_member;
    if (!PyArg_ParseTuple(arguments, "iy*LLLO!LL", &walk.descriptor, &memory, &base, &start, &stop, &PyTuple_Type,
                          &kinds, &largest_inline, &largest_member)) {
        return NULL;
    }
    walk.memory = (Text){memory.buf, memory.len};
    walk.base = base, walk.start = start, walk.stop = stop;
    walk.largest_inline = largest_inline, walk.largest_member = largest_member;
    if (base < 0 || start < base || start > INT64_MAX / 2) {
        result = Py_NewRef(Py_None);
    } else if (read_kinds(kinds, &walk)) {
        Samples samples;
        Py_BEGIN_ALLOW_THREADS
        walk_samples(&walk, &samples);
        Py_END_ALLOW_THREADS
        result = samples.count ? samples_as_tuple(&samples, walk.width) : Py_NewRef(Py_None);
        free_samples(&samples);
    }
    PyBuffer_Release(&memory);
    return result;
}

/* The module */

static PyObject *py_choose_instructions(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int portable;
    if (!PyArg_ParseTuple(arguments, "p", &portable)) return NULL;
#if HAS_AVX2
    use_avx2 = !portable && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
               __builtin_cpu_supports("bmi2");
#endif
    return PyUnicode_FromString(use_avx2 ? "avx2" : "portable");
}

static PyMethodDef functions[] = {
    {"choose_instructions", py_choose_instructions, METH_VARARGS, NULL},
    {"decode_jpeg", py_decode_jpeg, METH_VARARGS, NULL},
    {"decode_pngs", py_decode_pngs, METH_VARARGS, NULL},
    {"gather", py_gather, METH_VARARGS, NULL},
    {"resize", py_resize, METH_VARARGS, NULL},
    {"walk_samples", py_walk_samples, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    prepare_png_checksums();
    return PyModuleDef_Init(&definition);
}
